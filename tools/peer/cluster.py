#!/usr/bin/env python3
"""Time two ranks against one process, and print the table of docs/cluster.md.

Each rank has half of the cores, and a network namespace and a host name of its own. Open MPI joins them over
TCP: through a veth pair, or through two tun devices between which this script delays every packet. Nothing
else can be reached from either. The checkpoints are synthetic, with a vocabulary that is cut in proportion to
the layers, so that a token's bytes are divided as in the whole model. Run `make` first.
"""

import argparse
import contextlib
import fcntl
import json
import os
import select
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from table import Model, add_common_options, checked, known_config, launch, parse_model, run_json

MODELS = ("deepseek-v4-flash:4:64", "kimi-k3:4:48")
DIRECT, DELAYED = "10.0.0", "10.0.1"  # the two links' subnets
DELAYS_MS = (0.2, 1.0)
TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
OTHER_RANK_BYTES = 400 << 20  # beside its experts

Report = dict[str, Any]


@dataclass
class Hosts:
    agent: Path  # runs a command on the second, as ssh would
    cores: tuple[str, str]
    delay_seconds: float = 0


def open_tun(name: str) -> int:
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH", name.encode(), TUN_WITHOUT_HEADER))
    return tun


def relay(hosts: Hosts, first: int, second: int) -> None:
    """The ranks keep every core busy, so it asks to go before them."""
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    held: deque[tuple[float, int, bytes]] = deque()
    other = {first: second, second: first}
    with contextlib.suppress(OSError):  # the second host has gone
        while True:
            timeout = max(0, held[0][0] - time.monotonic()) if held else None
            for tun in select.select([first, second], [], [], timeout)[0]:
                held.append((time.monotonic() + hosts.delay_seconds, other[tun], os.read(tun, 1 << 16)))
            while held and held[0][0] <= time.monotonic():
                os.write(*held.popleft()[1:])


@contextlib.contextmanager
def two_hosts(home: Path) -> Iterator[Hosts]:
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    half = len(cores) // 2
    hosts = Hosts(home / "agent", (",".join(cores[:half]), ",".join(cores[half : 2 * half])))
    keeper = ["unshare", "-nu", "sh", "-c", "hostname second && echo && exec cat"]
    with subprocess.Popen(keeper, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as second:
        assert second.stdout
        second.stdout.readline()
        enter = f"nsenter -t {second.pid} -n -u"
        hosts.agent.write_text(f'#!/bin/sh\nshift\nexec {enter} taskset -c {hosts.cores[1]} sh -c "$*"\n')
        hosts.agent.chmod(0o755)
        socket.sethostname("first")
        tuns = open_tun("tun1"), open_tun("tun2")
        commands = [
            f"ip link add veth1 type veth peer name veth2 netns {second.pid}",
            f"ip link set tun2 netns {second.pid}",
        ]
        for number, prefix in ((1, ""), (2, enter)):
            commands.append(f"{prefix} ip link set lo up")
            for device, subnet in (("veth", DIRECT), ("tun", DELAYED)):
                commands.append(f"{prefix} ip address add {subnet}.{number}/24 dev {device}{number}")
                commands.append(f"{prefix} ip link set {device}{number} mtu 65000 up")
        for command in commands:
            subprocess.run(command.split(), check=True)
        threading.Thread(target=relay, args=(hosts, *tuns), daemon=True).start()
        yield hosts


def synthesize_in_proportion(args: argparse.Namespace, model: Model, home: Path) -> Path:
    folder = home / f"{model.name}-{model.layers}-{model.experts}-in-proportion"
    if not folder.exists():
        config = known_config(model.name)
        text = config.get("text_config", config)
        text["vocab_size"] = text["vocab_size"] * int(model.layers) // text["num_hidden_layers"] // 128 * 128
        shape, partial = home / "config.json", folder.with_name(f"{folder.name}.partial")
        shape.write_text(json.dumps(config))
        sizes = ["--layers", model.layers, "--experts", model.experts]
        checked(launch(args, args.spillway, "synth", shape, partial, *sizes))
        partial.rename(folder)
    return folder


@dataclass
class Bench:
    args: argparse.Namespace
    hosts: Hosts
    folder: Path

    def command(self, name: str, ram_bytes: int, prompt_tokens: int) -> list[object]:
        words = [self.args.spillway, name, self.folder, "--ram", ram_bytes, "--backends", "cpu", "--json"]
        words += ["--context", 1024, "--step", 256, "--draft", "off"]
        return words + ["--prompt-tokens", prompt_tokens, "--decode-tokens", 64] * (name == "bench")

    def alone(self, name: str, ram_bytes: int, cores: str, prompt_tokens: int = 256) -> Report:
        command = self.command(name, ram_bytes, prompt_tokens)
        return run_json(self.args, "taskset", "-c", cores, *command)

    def ranks(self, name: str, ram_bytes: list[int], delay_ms: float = 0, prompt_tokens: int = 256) -> Report:
        self.hosts.delay_seconds = delay_ms / 1e3
        settings = {
            "plm_rsh_agent": self.hosts.agent,
            "oob_tcp_if_include": f"{DIRECT}.0/24",
            "pml": "ob1",
            "btl": "self,tcp",
            "btl_tcp_if_include": f"{DELAYED if delay_ms else DIRECT}.0/24",
        }
        words: list[object] = ["taskset", "-c", self.hosts.cores[0], "mpirun", "--allow-run-as-root"]
        words += ["--bind-to", "none", *(word for pair in settings.items() for word in ("--mca", *pair))]
        for number, own_bytes in enumerate(ram_bytes, 1):
            words += [
                "-n",
                1,
                "-host",
                f"{DIRECT}.{number}",
                *self.command(name, own_bytes, prompt_tokens),
                ":",
            ]
        return run_json(self.args, *words[:-1])


def measure_once(bench: Bench) -> dict[str, float]:
    """Rank 0 has RAM for half of the experts, and rank 1 for three quarters."""
    all_cores = ",".join(bench.hosts.cores)
    whole = bench.alone("plan", 1 << 40, all_cores)
    expert_bytes = whole["experts"]["ram_bytes"]
    ram_bytes = [whole["ram_bytes"] - expert_bytes // 2, expert_bytes * 3 // 4 + OTHER_RANK_BYTES]
    streaming = bench.alone("bench", ram_bytes[0], bench.hosts.cores[0])["model"]
    large = bench.alone("bench", sum(ram_bytes), all_cores)["model"]
    report = bench.ranks("bench", ram_bytes)
    pair, link = report["model"], report["ranks"][0]
    figures = {
        "one rank streaming: decode, tok/s": streaming["decode_tok_s"],
        "one process with all cores and RAM: decode, tok/s": large["decode_tok_s"],
        "one process with all cores and RAM: prefill, tok/s": large["prefill_tok_s"],
        "two ranks: decode, tok/s": pair["decode_tok_s"],
        "two ranks: prefill, tok/s": pair["prefill_tok_s"],
        "two ranks over one streaming: decode": pair["decode_tok_s"] / streaming["decode_tok_s"],
        "two ranks over their limit: decode": pair["share_of_limit"],
        "two ranks over one process: decode": pair["decode_tok_s"] / large["decode_tok_s"],
        "two ranks over one process: prefill": pair["prefill_tok_s"] / large["prefill_tok_s"],
        "a layer's round trip less its compute, µs": 1e6 * link["round_trip_s"],
        "that over MPI's ping-pong": link["over_ping_pong"],
    }
    for delay_ms in DELAYS_MS:
        expected = bench.ranks("plan", ram_bytes, delay_ms)["expected_decode_tok_s"]
        delayed = bench.ranks("bench", ram_bytes, delay_ms, prompt_tokens=16)
        rate = delayed["model"]["decode_tok_s"]
        figures[f"{delay_ms:g} ms more each way: decode, tok/s"] = rate
        figures[f"{delay_ms:g} ms more each way: `plan` over that"] = expected / rate
        figures[f"{delay_ms:g} ms more each way: round trip over ping-pong"] = delayed["ranks"][0][
            "over_ping_pong"
        ]
    print(json.dumps(figures, indent=1), file=sys.stderr)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=parse_model, help="NAME:LAYERS:EXPERTS")
    parser.add_argument(
        "--runs", type=int, default=3, help="the table has their medians; default: %(default)s"
    )
    add_common_options(parser, 600)
    args = parser.parse_args()
    models = args.models or [parse_model(text) for text in MODELS]
    if not all(model.layers and model.experts for model in models):
        parser.error("a model is NAME:LAYERS:EXPERTS")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("two ranks need two cores")
    if "SPILLWAY_IS_CONFINED" not in os.environ:
        os.environ["SPILLWAY_IS_CONFINED"] = "1"
        os.execvp("unshare", ["unshare", "-rnu" if os.geteuid() else "-nu", sys.executable, *sys.argv])
    with tempfile.TemporaryDirectory() as scratch, two_hosts(Path(scratch)) as hosts:
        os.environ["XDG_CACHE_HOME"] = scratch
        home = args.keep or Path(scratch)
        home.mkdir(parents=True, exist_ok=True)
        benches = [Bench(args, hosts, synthesize_in_proportion(args, model, home)) for model in models]
        columns = [[measure_once(bench) for _ in range(args.runs)] for bench in benches]
    print("| | " + " | ".join(model.title() for model in models) + " |\n|---|" + "--:|" * len(models))
    for name in columns[0][0]:
        cells = [f"{statistics.median(run[name] for run in runs):.3g}" for runs in columns]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
