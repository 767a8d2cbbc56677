"""`doctor` on a small real model, which is downloaded, and on copies of it that are wrong."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import PROGRAM, private_environment, synthesise


def doctor(home, *words):
    command = [PROGRAM, "doctor", "--ram", "2G", *words]
    done = subprocess.run(command, env=private_environment(home), capture_output=True, text=True, check=False)
    assert str(home) not in done.stdout
    return done.returncode, done.stdout


@pytest.fixture(scope="module")
def real():
    command = [PROGRAM, "pull", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode and "cannot get" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip())


def test_the_machine_is_described_and_nothing_is_left_behind(tmp_path):
    status, said = doctor(tmp_path)
    assert status == 0 and all(word in said for word in ("GB/s", "huge pages", "NUMA", "cuda", "vulkan"))
    assert not list(tmp_path.rglob("doctor*"))


def test_a_damaged_model_is_reported_without_its_path(tmp_path):
    model = synthesise("llama", tmp_path, max_position_embeddings=2048)
    assert doctor(tmp_path, model)[0] == 0
    next(model.glob("*.safetensors")).write_bytes(b"")
    status, said = doctor(tmp_path, model)
    assert status == 1 and "MODEL/model" in said


def test_a_real_model_passes(real, tmp_path):
    status, said = doctor(tmp_path, real)
    assert status == 0 and re.search(r"ok +text", said) and re.search(r"ok +release", said)


@pytest.mark.parametrize(("a", "b", "finding"), [(b"3", b"4", "release"), (b"2", b"27", "text")])
def test_two_swapped_layers_fail(real, tmp_path, a, b, finding):
    copy = shutil.copytree(real, tmp_path / "copy")
    with (copy / "model.safetensors").open("r+b") as shard:
        header = shard.read(int.from_bytes(shard.read(8), "little"))
        shard.seek(8)
        shard.write(re.sub(rb"(?<=layers\.)\d+", lambda n: {a: b, b: a}.get(n[0], n[0]), header))
    status, said = doctor(tmp_path, copy)
    assert status == 1 and re.search(rf"WRONG +{finding}", said)
