"""What the scripts that print a table of speeds share: rows, checkpoints, and running a program."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
HEADING = "| work | spillway | which is | llama.cpp | ratio |\n|---|--:|---|--:|--:|"


class RunError(Exception):
    pass


@dataclass
class Row:
    work: str
    unit: str = "tok/s"
    ours: float | None = None
    remark: str = ""
    theirs: float | None = None
    errors: list[str] = field(default_factory=list)
    reports: dict[str, Any] = field(default_factory=dict)  # as the programs gave them

    def markdown(self) -> str:
        ours, theirs = (f"{x:,.1f} {self.unit}" if x else "" for x in (self.ours, self.theirs))
        ratio = ""
        if self.ours and self.theirs:
            ratio = f"{self.theirs / self.ours if self.unit == 'ms' else self.ours / self.theirs:.2f}"
        return f"| {self.work} | {ours or 'failed'} | {self.remark} | {theirs} | {ratio} |"


@dataclass(frozen=True)
class Model:
    name: str
    layers: str = ""
    experts: str = ""

    def title(self) -> str:
        sizes = [f"{n} {what}" for n, what in ((self.layers, "layers"), (self.experts, "experts")) if n]
        return ", ".join([self.name, *sizes])


def parse_model(text: str) -> Model:
    if not re.fullmatch(r"\w[\w.-]*(:\d*){0,2}", text):
        raise argparse.ArgumentTypeError(f"{text} is not NAME[:LAYERS[:EXPERTS]]")
    return Model(*text.split(":"))


@contextmanager
def recording(errors: list[str]) -> Iterator[None]:
    """A failure inside is noted, and ends only that piece of work."""
    try:
        yield
    except (RunError, OSError, subprocess.TimeoutExpired, LookupError, ValueError) as error:
        errors.append(str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}")
        print(f"failed: {errors[-1]}", file=sys.stderr)


def launch(args: argparse.Namespace, *command: object) -> subprocess.CompletedProcess[str]:
    words, start = [str(word) for word in command], time.monotonic()
    done = subprocess.run(words, capture_output=True, errors="replace", timeout=args.timeout, check=False)
    print(f"  {time.monotonic() - start:5.1f} s  {' '.join(words)}", file=sys.stderr)
    return done


def checked(done: subprocess.CompletedProcess[str]) -> str:
    if done.returncode:
        raise RunError(
            f"{Path(done.args[0]).name} ended with status {done.returncode}:\n{done.stderr[-1500:]}"
        )
    return done.stdout


def run_json(args: argparse.Namespace, *command: object) -> Any:
    return json.loads(checked(launch(args, *command)))


def plan(args: argparse.Namespace, model: Path, flags: list[object]) -> Any:
    return run_json(args, args.spillway, "plan", model, "--json", *flags)


def vram_for_share(args: argparse.Namespace, model: Path, flags: list[object], share: float) -> int:
    """The --vram that holds the trunk and this share of the experts."""
    found = plan(args, model, flags)
    experts = sum(found["experts"].values())
    vram = found["vram_bytes"] + (1 << 30) - int(experts * (0.8 - share))
    found = plan(args, model, [*flags, "--vram", vram])
    # The cache has the workspace between prompts, so that much of it cannot be taken away.
    lacking = int(experts * share) - found["gpus"][0]["expert_cache_bytes"]
    return int(vram + (4 << 20) + max(lacking, -found["experts"]["vram_bytes"]))


def warm_prefill_rate(timed: dict[str, Any], tokens: int) -> float:
    """From `bench`'s report of a model. llama-bench does not time its first prompt either."""
    return float(tokens / timed["warm_prefill_s"] if timed.get("warm_prefill_s") else timed["prefill_tok_s"])


def credit_peer(done: subprocess.CompletedProcess[str], decode: Row, prefill: Row) -> None:
    """Gives each row the best of llama-bench's runs."""
    for test in map(json.loads, checked(done).splitlines()):
        row = decode if test["n_gen"] else prefill
        row.reports.setdefault("llama.cpp", []).append(test)
        row.theirs = max(row.theirs or 0, *test["samples_ts"])


def peer_command(args: argparse.Namespace, gguf: Path, decode: Row) -> list[object]:
    threads = decode.reports["spillway"]["threads"]
    return [args.peer / "llama-bench", "-m", gguf, "-fa", "on", "-t", threads, "-r", 2, "-o", "jsonl"]


def peer_with_experts_in_ram(
    args: argparse.Namespace, gguf: Path, prompt: int, decode: Row, prefill: Row
) -> None:
    """llama.cpp decodes fastest from a mapping, whose experts it may repack, and reads prompts five times as
    fast from pinned memory. So it runs both ways."""
    command = [*peer_command(args, gguf, decode), "-ngl", 999, "--n-cpu-moe", 999, "-n", 32]
    credit_peer(launch(args, *command, "--load-mode", "mmap", "-p", 0), decode, prefill)
    credit_peer(launch(args, *command, "--load-mode", "none", "-p", prompt, "-ub", prompt), decode, prefill)


def merged(config: dict[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    return config | {
        k: merged(config.get(k) or {}, v) if isinstance(v, dict) else v for k, v in patch.items()
    }


def known_config(name: str) -> dict[str, Any]:
    manifest = json.loads((ROOT / f"models/{name}.json").read_text())
    return merged(known_config(manifest["like"]) if "like" in manifest else {}, manifest.get("config", {}))


def synthesize(args: argparse.Namespace, model: Model, home: Path) -> Path:
    """The model's checkpoint under `home`, written unless an earlier run left it there."""
    folder = home / f"{model.name}-{model.layers or 'all'}-{model.experts or 'all'}"
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        sizes = ["--layers", model.layers] * bool(model.layers) + ["--experts", model.experts] * bool(
            model.experts
        )
        checked(launch(args, args.spillway, "synth", model.name, partial, *sizes))
        partial.rename(folder)
    return folder


@contextmanager
def serving(args: argparse.Namespace, folder: Path, flags: list[object]) -> Iterator[str]:
    """The address of a server that runs meanwhile."""
    command = [args.spillway, "serve", folder, "--port", 0, "--save", "off", *flags]
    with subprocess.Popen([str(word) for word in command], stderr=subprocess.PIPE, text=True) as server:
        try:
            found = next(filter(None, (re.search(r"http://\S+", line) for line in server.stderr or [])), None)
            if not found:
                raise RunError("the server did not start")
            yield found[0]
        finally:
            server.terminate()


def served_rate(url: str, streams: int, tokens: int) -> float:
    """Tokens a second of so many completions at once, from the first event of any to the last."""
    body = {"prompt": "Hello", "max_tokens": tokens, "temperature": 100, "ignore_eos": True, "stream": True}
    headers = {"Content-Type": "application/json"}

    def event_times(_: int) -> list[float]:
        request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as reply:
            return [time.monotonic() for line in reply if line.startswith(b"data:")]

    with ThreadPoolExecutor(streams) as pool:
        times = [moment for stream in pool.map(event_times, range(streams)) for moment in stream]
    return streams * (tokens - 1) / (max(times) - min(times))


def report(measured: Iterator[Row], json_path: Path | None) -> None:
    rows = []
    for row in measured:
        rows.append(row)
        print(row.markdown(), file=sys.stderr)
        if json_path:
            json_path.write_text(json.dumps([asdict(r) for r in rows], indent=1) + "\n")
    print(HEADING, *(row.markdown() for row in rows), sep="\n")
    sys.exit(any(row.errors for row in rows))


def find_program(path: str) -> Path:
    if not shutil.which(path):
        raise argparse.ArgumentTypeError(f"{path} is missing; `make` builds it")
    return Path(path).absolute()


def add_common_options(parser: argparse.ArgumentParser, timeout: float) -> None:
    add = parser.add_argument
    add("--timeout", type=float, default=timeout, help="seconds for any one program; default: %(default)s")
    add("--keep", type=Path, help="keep the synthetic checkpoints in this folder, and reuse them")
    add("--spillway", type=find_program, default=str(ROOT / "build/bin/spillway"))


def parse_with_peer_options(parser: argparse.ArgumentParser, timeout: float) -> argparse.Namespace:
    add_common_options(parser, timeout)
    add = parser.add_argument
    add("--no-peer", action="store_true", help="time spillway alone")
    add("--json", type=Path, help="a file for the rows and the programs' reports, rewritten after each row")
    add("--peer", type=Path, default=ROOT / "build/peer/cuda/bin", help="holds the peer's programs")
    args = parser.parse_args()
    args.peer = args.peer.absolute()
    if not args.no_peer and not shutil.which(args.peer / "llama-bench"):
        parser.error(f"{args.peer} holds no llama-bench; run tools/peer/build.py, or pass --no-peer")
    return args
