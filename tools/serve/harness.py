"""A real `spillway serve` on a free port of this machine, for the tests and the benchmarks."""

import http.client
import json
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.get("SPILLWAY", str(ROOT / "build/bin/spillway"))

Json = dict[str, Any]


def synthesise(fixture: str, folder: Path, **changes: object) -> Path:
    """A tiny random model of a fixture's shape, with `changes` to its config."""
    config = json.loads((ROOT / "tests/fixtures" / fixture / "config.json").read_text())
    config.get("text_config", config).update(changes)
    shape = folder / f"{fixture}.json"
    shape.write_text(json.dumps(config))
    command = [PROGRAM, "synth", str(shape), str(folder / fixture), "--seed", "1"]
    subprocess.run(command, check=True, capture_output=True)
    return folder / fixture


def private_environment(home: Path) -> dict[str, str]:
    """Keeps saved prompts and conversations out of the user's own folders."""
    return os.environ | {"XDG_CACHE_HOME": str(home / "cache"), "XDG_DATA_HOME": str(home / "data")}


class Server:
    """Leaving its `with` block sends SIGTERM, and fails unless the exit is clean."""

    def __init__(self, model: Path, home: Path, *options: str) -> None:
        self.log = home / "serve.log"
        with self.log.open("w") as log:
            command = [PROGRAM, "serve", str(model), "--port", "0", *options]
            self.process = subprocess.Popen(command, stderr=log, env=private_environment(home))
        while "http://" not in (said := self.log.read_text()) or not said.endswith("\n"):
            assert self.process.poll() is None, said
            time.sleep(0.01)
        self.url = said.split()[-1]
        self.port = int(self.url.rsplit(":", 1)[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log.read_text()[-3000:]

    def send(self, path: str, body: object = None, **headers: str) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=3600)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def fetch(self, path: str, body: object = None, **headers: str) -> tuple[int, str]:
        with self.send(path, body, **headers).getresponse() as response:
            return response.status, response.read().decode()

    def chat(self, messages: list[Json], **fields: object) -> Json:
        status, text = self.fetch("/v1/chat/completions", {"messages": messages, "temperature": 0} | fields)
        assert status == 200, text
        return json.loads(text)

    def metric(self, name: str) -> float:
        lines = self.fetch("/metrics")[1].splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"spillway_{name} "))

    def resident_bytes(self) -> int:
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE")


def events(response: http.client.HTTPResponse) -> Iterator[Json]:
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line[6:])


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def computed(reply: Json) -> int:
    """The tokens of the prompt that were not cached."""
    return reply["usage"]["prompt_tokens"] - reply["usage"]["prompt_tokens_details"]["cached_tokens"]
