"""`list`, `rm`, and the question before a large download."""

import fcntl
import json
import os
import shutil

import pytest

from harness import synthesise
from mock_hub import Hub, files_of, listed


@pytest.fixture
def hub(tmp_path):
    with Hub(files_of(synthesise("llama", tmp_path)), tmp_path) as hub:
        yield hub


def run(hub, *command):
    with hub.start(*command) as process:
        said = "".join(process.communicate())
    return process.returncode, said


def answer(hub, reply, *command):
    user, program = os.openpty()
    with hub.start(*command, terminal=program) as process, os.fdopen(user, "r+b", buffering=0) as terminal:
        os.close(program)
        shown = b""
        while b"[y/N]" not in shown:
            shown += terminal.read(1000)
        terminal.write(reply)
        return process.wait(), shown.decode()


def stored(hub):
    return run(hub, "list")[1].split("Known by name")[0]


def test_rm_asks_first_and_frees_every_drive(hub, tmp_path):
    assert run(hub, "pull", "mock/model", "--to", str(tmp_path / "drive"))[0] == 0
    assert run(hub, "pull", "mock/other")[0] == 0
    assert any(path.is_file() for path in (tmp_path / "drive").rglob("*"))
    assert "mock/model" in stored(hub) and "incomplete" not in stored(hub)

    assert run(hub, "rm", "mock/model")[0] == 2
    assert answer(hub, b"\n", "rm", "mock/model")[0] == 1
    assert "mock/model" in stored(hub)
    assert answer(hub, b"y\n", "rm", "mock/model")[0] == 0
    assert "mock/model" not in stored(hub) and "mock/other" in stored(hub)
    assert not any(path.is_file() for path in (tmp_path / "drive").rglob("*"))


def test_rm_removes_the_smaller_copies_of_every_revision(hub, tmp_path):
    hub.pull()
    current = next((tmp_path / "hub").rglob("snapshots/*"))
    older = shutil.copytree(current, current.with_name("0" * 40), symlinks=True)
    for folder in (current, older):
        assert run(hub, "bench", str(folder), "--dense-format", "q8", "--prompt-tokens", "4")[0] == 0
    assert len({path.parent for path in tmp_path.rglob("*.q8")}) == 2
    assert run(hub, "rm", "mock/model", "--yes")[0] == 0
    assert not list(tmp_path.rglob("*.q8"))


def test_rm_leaves_what_is_not_its_own(hub, tmp_path):
    hub.pull()
    blob = next(path for path in (tmp_path / "hub").rglob("snapshots/*/*.safetensors")).resolve()
    mine = blob.rename(tmp_path / "mine.safetensors")
    blob.symlink_to(mine)
    for name in (str(tmp_path / "llama"), "mock/model/../..", "mock"):
        assert run(hub, "rm", name, "--yes")[0] == 1
    with next((tmp_path / "hub").rglob("*.lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "being downloaded" in run(hub, "rm", "mock/model", "--yes")[1]
    assert run(hub, "rm", "mock/model", "--yes")[0] == 0
    assert mine.exists() and (tmp_path / "llama/config.json").exists() and not blob.parent.exists()


def test_rm_takes_one_gguf_variant(hub, tmp_path):
    folder = tmp_path / "hub/models--a--b"
    for part in ("blobs", "snapshots/" + "a" * 40):
        (folder / part).mkdir(parents=True)
    for name in ("Q4_K_M", "Q8_0"):
        (folder / "blobs" / name).write_text(name)
        (folder / "snapshots" / ("a" * 40) / f"b-{name}.gguf").symlink_to(f"../../blobs/{name}")
    assert run(hub, "rm", "a/b:q8_0", "--yes")[0] == 0
    assert "a/b:Q4_K_M" in stored(hub) and "Q8_0" not in stored(hub)
    assert [path.name for path in (folder / "blobs").iterdir()] == ["Q4_K_M"]


def test_a_large_download_is_asked_about(hub, tmp_path):
    if shutil.disk_usage(tmp_path).free < 25e9:
        pytest.skip("a download for which there is no room is refused before the question")
    tree = [listed(*file) for file in hub.files.items()]
    next(file for file in tree if "lfs" in file)["lfs"]["size"] = 21 * 10**9
    asked = []

    def claim_more(handler):
        asked.append(handler.path)
        if "/tree/" in handler.path:
            handler.begin(200, len(body := json.dumps(tree).encode()))
            handler.wfile.write(body)
        return "/tree/" in handler.path

    hub.intercept = claim_more
    status, shown = answer(hub, b"no\n", "pull", "mock/model")
    assert status == 1 and "Download 21 GB?" in shown
    assert not any(path.endswith(".safetensors") for path in asked)
