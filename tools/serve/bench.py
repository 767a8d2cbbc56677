#!/usr/bin/env python3
"""The server's benchmarks, on a tiny synthetic model unless --model is given."""

import argparse
import json
import random
import socket
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import PROGRAM, Json, Server, computed, events, private_environment, synthesise, user
from mock_hub import Hub, files_of


def prose(seed: int, characters: int) -> str:
    return "".join(random.Random(seed).choices("etaoinshrdlu ", k=characters))


def follow_up(model: Path, home: Path, arguments: argparse.Namespace) -> None:
    """A long conversation, with a side request between turns and its reasoning left out of the history."""
    history: list[Json] = []

    def turn(server: Server, label: str) -> None:
        history.append(user(prose(len(history), 50)))
        start = time.monotonic()
        reply = server.chat(history, max_tokens=32)
        seconds = time.monotonic() - start
        print(
            f"  {label}: computed {computed(reply)} of {reply['usage']['prompt_tokens']} in {seconds:.2f} s"
        )
        assert label == "cold" or computed(reply) < 250
        history.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        server.chat([user("Give this conversation a title.")], max_tokens=8)

    with Server(model, home) as server:
        while True:
            history += [
                user(prose(len(history), 400)),
                {"role": "assistant", "content": prose(-len(history), 400)},
            ]
            counted = server.fetch("/v1/messages/count_tokens", {"messages": history[:-1]})[1]
            if json.loads(counted)["input_tokens"] >= arguments.tokens:
                break
        turn(server, "cold")
        turn(server, "follow-up")
    with Server(model, home) as server:
        turn(server, "after a restart")


def soak(model: Path, home: Path, arguments: argparse.Namespace) -> None:
    """Every reply must be the one that its request gets alone, from a server with no saved state."""
    system = {"role": "system", "content": prose(0, 200)}
    asked = [[system, user(prose(i + 1, 20 + 3 * i))] for i in range(96)]

    def text(message: Json) -> str:
        return message.get("reasoning_content", "") + (message.get("content") or "")

    with Server(model, home, "--exact", "--save", "off") as server:
        alone = [text(server.chat(messages, max_tokens=64)["choices"][0]["message"]) for messages in asked]

    def client(seed: int) -> list[str]:
        chance, outcomes = random.Random(seed), []
        while time.monotonic() < deadline:
            time.sleep(chance.uniform(0, 2 * arguments.think_seconds))
            i, hangs_up = chance.randrange(len(asked)), chance.random() < 0.2
            body = {"messages": asked[i], "temperature": 0, "max_tokens": 64, "stream": True}
            with server.send("/v1/chat/completions", body).getresponse() as response:
                said = ""
                for count, event in enumerate(events(response)):
                    said += text(event["choices"][0]["delta"])
                    if hangs_up and count >= i % 8:
                        break
            is_right = alone[i].startswith(said) if hangs_up else said == alone[i]
            outcomes.append("wrong" if not is_right else "hung up" if hangs_up else "right")
        return outcomes

    options = ["--exact", "--parallel", "4", "--context", "4096", "--prefix-disk", "8M"]
    with Server(model, home, *options) as server, ThreadPoolExecutor(32) as clients:
        deadline = time.monotonic() + arguments.seconds
        results = clients.map(client, range(32))
        megabytes = []
        for _ in range(10):
            time.sleep(arguments.seconds / 10)
            megabytes.append(round(server.resident_bytes() / 1e6))
        outcomes = [outcome for result in results for outcome in result]
        print(f"  {server.metric('requests_cancelled_total'):.0f} requests were stopped by a hang-up")
    print(" ", {kind: outcomes.count(kind) for kind in ("right", "hung up", "wrong")})
    print(f"  resident MB after each tenth: {megabytes}")
    assert "wrong" not in outcomes


def kill(model: Path, home: Path, arguments: argparse.Namespace) -> None:
    """Kills chats as they write a conversation or state. Each saved turn must stay, and state be sound."""
    command = [PROGRAM, "chat", str(model), "--exact", "--temperature", "0", "--max-tokens", "2"]
    environment = private_environment(home)
    folder = home / "data/spillway/conversations"
    saved: dict[Path, list[Json]] = {}
    attempt = torn = 0
    while torn < arguments.kills:
        watched = home / "cache/spillway/prefixes" if torn % 2 else folder
        resume = ["--resume", "last"] if attempt % 5 else []
        before = len(saved[max(saved, key=lambda path: path.stat().st_mtime_ns)]) if resume else 0
        with subprocess.Popen(
            command + resume,
            env=environment,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
        ) as chat:
            assert chat.stdin and chat.stderr
            chat.stdin.write("".join(prose(100 * attempt + i, 30) + ".\n" for i in range(20)))
            chat.stdin.flush()
            assert any(" cached" in line for line in chat.stderr)  # a turn's summary follows its save
            while chat.poll() is None and not any(watched.glob(f"*.{chat.pid}.tmp")):
                pass
            chat.kill()
            turns = 1 + chat.stderr.read().count(" cached")
        now = {path: json.loads(path.read_text())["messages"] for path in folder.glob("*.json")}
        assert all(now[path][: len(messages)] == messages for path, messages in saved.items())
        assert len(now[max(now, key=lambda path: path.stat().st_mtime_ns)]) >= before + 2 * turns
        saved = now
        attempt += 1
        torn += any(watched.glob(f"*.{chat.pid}.tmp"))

    for path in saved:
        resumed = [
            subprocess.run(
                [*command, "--resume", path.stem, "--max-tokens", "16", "--save", save],
                env=environment,
                input=b"And then?\n",
                capture_output=True,
                check=True,
            ).stdout
            for save in ("off", "on")
        ]
        assert resumed[0] == resumed[1], "the saved state gave another answer than a cold run"
    print(f"  {attempt} kills, {torn} within a write: no turn of {len(saved)} conversations was lost")


def peak_bytes(server: Server) -> int:
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))


def memory(model: Path, home: Path, arguments: argparse.Namespace) -> None:
    """Mixed requests from 8 clients under --ram 300M. One in a hundred has 16 MB."""
    chat = "/v1/chat/completions"
    turns = [{"role": ("user", "assistant")[i % 2], "content": prose(i, 200)} for i in range(101)]
    large = [
        json.dumps({"messages": [user(prose(0, 100_000) * 160)]}).encode(),
        json.dumps({"messages": turns * 300 + [user(prose(0, 100_000) * 90)]}).encode(),
        b'{"messages": [' + b"[]," * 5_300_000 + b"[]]}",
    ]

    def request(i: int) -> int:
        if i % 100 == 0:
            return server.fetch(chat, large[i // 100 % len(large)])[0]
        if i % 10 == 1:
            return server.fetch("/v1/messages/count_tokens", {"messages": turns})[0]
        if i % 10 == 2:
            return server.fetch(chat, b'{"messages": [' + prose(i, 5000).encode())[0]
        body = {"messages": [user(prose(i, 20 + i % 100))], "max_tokens": 2, "stream": i % 2 == 0}
        return server.fetch(chat, body)[0]

    options = ["--ram", "300M", "--threads", "1", "--prefix-disk", "64M"]
    tenth, statuses, megabytes = arguments.requests // 10, list[int](), []
    with Server(model, home, *options) as server, ThreadPoolExecutor(8) as clients:
        for first in range(0, 10 * tenth, tenth):
            statuses += clients.map(request, range(first, first + tenth))
            megabytes.append(round(server.resident_bytes() / 1e6))
        print(f"  resident MB after each tenth: {megabytes}; at most {peak_bytes(server) / 1e6:.0f}")
    print("  statuses:", {status: statuses.count(status) for status in sorted(set(statuses))})


def health(model: Path, home: Path, arguments: argparse.Namespace) -> None:
    """/health beside connections that are idle, or send a head or a body one byte at a time."""
    starts = [b"", b"GET /", b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n\r\n"]
    with Server(model, home) as server:
        others = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(arguments.connections)]
        milliseconds = []
        for turn in range(100):
            for i, other in enumerate(others):
                other.sendall(b"x" if turn and i % 3 else starts[i % 3])
            start = time.monotonic()
            assert server.fetch("/health")[0] == 200
            milliseconds.append(1000 * (time.monotonic() - start))
        server.chat([user("Hi")], max_tokens=1)
    print(f"  median {statistics.median(milliseconds):.1f} ms, at most {max(milliseconds):.1f}")


def pull(model: Path, home: Path, arguments: argparse.Namespace) -> None:
    """From a hub that gives each connection 2 MB/s."""
    for shards in (1, 8, 40):
        extra = {
            f"extra-{i}.safetensors": random.Random(i).randbytes(80_000_000 // shards) for i in range(shards)
        }
        with Hub(files_of(model) | extra, home / str(shards), 2e6) as hub:
            start = time.monotonic()
            hub.pull()
            rate = sum(map(len, hub.files.values())) / (time.monotonic() - start)
        print(f"  80 MB in {shards} shards: {rate / 1e6:.1f} MB/s, {hub.most_at_once} transfers at once")


BENCHMARKS = {
    "follow-up": follow_up,
    "soak": soak,
    "kill": kill,
    "memory": memory,
    "health": health,
    "pull": pull,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--model", type=Path, help="a checkpoint folder")
    parser.add_argument(
        "--fixture", default="kimi_k3", help="the synthetic model's shape, from tests/fixtures"
    )
    parser.add_argument("--tokens", type=int, default=20000, help="follow-up: the conversation's length")
    parser.add_argument("--seconds", type=float, default=600, help="soak: its length")
    parser.add_argument("--think-seconds", type=float, default=4, help="soak: a client's mean pause")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--requests", type=int, default=10000, help="memory: their number")
    parser.add_argument("--connections", type=int, default=500, help="health: idle and slow ones")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        model = arguments.model or synthesise(arguments.fixture, home, max_position_embeddings=32768)
        print(f"{arguments.benchmark}, {model.name}{'' if arguments.model else ' (synthetic)'}")
        BENCHMARKS[arguments.benchmark](model, home, arguments)


if __name__ == "__main__":
    main()
