"""A Hugging Face hub on loopback, for the tests and the benchmark of downloads."""

import hashlib
import json
import subprocess
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self

from harness import PROGRAM, Json, private_environment

PIECE_BYTES = 1 << 16


def listed(name: str, data: bytes) -> Json:
    if name.endswith(".safetensors"):
        return {
            "type": "file",
            "path": name,
            "lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)},
        }
    digest = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    return {"type": "file", "path": name, "oid": digest, "size": len(data)}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: "Hub"

    def log_message(self, format: str, *args: object) -> None:
        pass

    def begin(self, status: int, length: int, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in ({"Content-Length": str(length)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self) -> None:
        hub, name = self.server, self.path.rsplit("/", 1)[1]
        if hub.intercept(self):
            return
        if "/api/" in self.path:
            files = [listed(*file) for file in hub.files.items()] if "/tree/" in self.path else None
            body = json.dumps(files or {"sha": "a" * 40}).encode()
            self.begin(200, len(body))
            self.wfile.write(body)
        elif "/resolve/" in self.path:
            self.begin(302, 0, {"Location": f"/cdn/{name}"})
        else:
            self.send_file(hub.files[name])

    def send_file(self, data: bytes) -> None:
        hub, wanted = self.server, self.headers.get("Range") if self.server.honours_ranges else None
        first, last = (wanted or "bytes=0-")[6:].split("-")
        begin, end = int(first), int(last) + 1 if last else len(data)
        extent = {"Content-Range": f"bytes {begin}-{end - 1}/{len(data)}"} if wanted else {}
        self.begin(206 if wanted else 200, end - begin, extent)
        hub.sending.add(self)
        try:
            for at in range(begin, end, PIECE_BYTES):
                piece = data[at : min(end, at + PIECE_BYTES)]
                time.sleep(len(piece) / hub.connection_rate)
                with hub.lock:
                    hub.most_at_once = max(hub.most_at_once, len(hub.sending))
                    hub.sent_bytes += len(piece)
                    if hub.sent_bytes > hub.cut_after_bytes:
                        self.close_connection = True
                        return
                self.wfile.write(piece)
        finally:
            hub.sending.discard(self)


class Hub(ThreadingHTTPServer):
    """Serves `files` under any name. `intercept` may answer a request itself, and then returns True."""

    request_queue_size = 64

    def __init__(self, files: dict[str, bytes], home: Path, connection_rate: float = 1e12) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.home, self.connection_rate = files, home, connection_rate
        self.intercept: Callable[[Handler], bool] = lambda _: False
        self.honours_ranges = True
        self.cut_after_bytes = float("inf")
        self.lock = threading.Lock()
        self.sending: set[Handler] = set()
        self.sent_bytes = self.most_at_once = 0

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """A client hangs up on the part of a reply that it has given to another connection."""

    def start(self, *command: str, terminal: int | None = None) -> "subprocess.Popen[str]":
        environment = private_environment(self.home) | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        pipe, keys = subprocess.PIPE, terminal or subprocess.DEVNULL
        return subprocess.Popen(
            [PROGRAM, *command], env=environment, stdin=keys, stdout=pipe, stderr=terminal or pipe, text=True
        )

    def pull(self) -> str:
        """Checks every file, and gives the messages."""
        with self.start("pull", "mock/model") as process:
            folder, said = process.communicate()
        assert process.returncode == 0, said
        assert files_of(Path(folder.strip())) == self.files
        return said


def files_of(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}
