#!/usr/bin/env python3
"""Time ggml and spillway in turns on this machine, and print both with their ratio. Run build.py first.

Without --model: Kimi K3's routed experts, 16 of 64 for each token.
With --model: prefill and decode of that checkpoint on the CPU, against llama-bench on a BF16 copy.

ggml runs in every variant (threading, weight layout, flash attention), and the fastest is shown.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
THREADING = ("openmp", "pool")
CHOSEN = 16
EXPERT_BYTES = 17_547_264
EXPERT_FLOP = 2 * 3 * 3584 * 3072
PROMPT_TOKENS, DECODE_TOKENS = 512, 64
PREFILL, DECODE = f"prefill {PROMPT_TOKENS}, tok/s", f"decode {DECODE_TOKENS}, tok/s"
# ggml does not ask for huge pages; this makes malloc ask for it.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@dataclass
class Rate:
    """One round of one piece of work. `best` is None where only a typical rate is reported."""

    work: str
    runner: str
    median: float
    best: float | None = None


def run_json(*command: object, env: dict[str, str] | None = None) -> Any:
    words = [str(word) for word in command]
    if not Path(words[0]).exists():
        sys.exit(f"{words[0]} is missing; `make` builds spillway, and tools/peer/build.py the peer")
    done = subprocess.run(words, env=os.environ | (env or {}), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout)


def spillway_bench(args: argparse.Namespace, *flags: object) -> Any:
    report = run_json(args.spillway, "bench", *flags, "--json", "--threads", args.threads)
    print(f"  RAM read {report['ram_gb_s']:.1f} GB/s", file=sys.stderr)
    return report


def expert_rate(runner: str, timing: dict[str, Any]) -> Rate:
    tokens = timing["tokens"]
    unit, amount = ("GB/s", EXPERT_BYTES) if tokens == 1 else ("GFLOP/s", EXPERT_FLOP * tokens)
    giga = CHOSEN * amount / 1e9
    work = f"{timing['backend']} experts x {tokens}, {unit}"
    return Rate(work, runner, giga / timing["median_s"], giga / timing["best_s"])


def experts_round(args: argparse.Namespace) -> Iterator[Rate]:
    builds = [("cuda", "cuda")] * args.cuda + [(threading, "cpu") for threading in THREADING]
    rms: dict[int, float] = {}
    for build, backend in builds:
        for timing in run_json(args.work / build / "bin/experts", backend, args.threads, env=HUGE_PAGES):
            variant = f"{build} {timing['layout']}"
            if abs(timing["rms"] / rms.setdefault(timing["tokens"], timing["rms"]) - 1) > 0.01:
                sys.exit(f"ggml's {variant} output differs from the first variant's")
            yield expert_rate(variant, timing)
    for timing in spillway_bench(args, "--backends", "cuda,cpu" if args.cuda else "cpu")["experts"]:
        yield expert_rate("spillway", timing)


def converted(model: Path, work: Path) -> Path:
    """The checkpoint as a BF16 GGUF file, written by llama.cpp's converter on first use."""
    files = [(str(f.resolve()), f.stat().st_mtime_ns) for f in sorted(model.glob("*.safetensors"))]
    if not files:
        sys.exit(f"{model} holds no .safetensors file")
    gguf = work / f"{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}.gguf"
    if not gguf.exists():
        converter = next(work.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"), None)
        if converter is None:
            sys.exit(f"{work} holds no llama.cpp; run tools/peer/build.py openmp pool llama")
        partial = gguf.with_suffix(".partial")
        flags = ["--outtype", "bf16", "--outfile", str(partial)]
        subprocess.run([sys.executable, converter, model, *flags], stdout=sys.stderr, check=True)
        partial.rename(gguf)
    return gguf


def model_round(args: argparse.Namespace) -> Iterator[Rate]:
    bench = [args.work / "llama/bin/llama-bench", "-m", converted(args.model, args.work), "-o", "json"]
    bench += ["-p", PROMPT_TOKENS, "-n", DECODE_TOKENS, "-t", args.threads, "-fa", "off,on", "-r", 1]
    for threading in THREADING:
        libraries = args.work / threading / "ggml/src"  # loaded in place of llama-bench's own
        if not (libraries / "libggml-cpu.so").exists():
            sys.exit(f"{libraries} holds no ggml; run tools/peer/build.py {threading}")
        for test in run_json(*bench, env=HUGE_PAGES | {"LD_LIBRARY_PATH": str(libraries)}):
            variant = f"{threading} {'flash' if test['flash_attn'] else 'no flash'}"
            yield Rate(PREFILL if test["n_prompt"] else DECODE, variant, test["avg_ts"])
    sizes = ["--prompt-tokens", PROMPT_TOKENS, "--decode-tokens", DECODE_TOKENS]
    ours = spillway_bench(args, args.model, "--backends", "cpu", *sizes)["model"]
    yield Rate(PREFILL, "spillway", ours["prefill_tok_s"])
    yield Rate(DECODE, "spillway", ours["decode_tok_s"])


def print_table(rates: list[Rate]) -> None:
    """Over the rounds: the median of the medians, and the best of the bests."""
    rounds: dict[str, dict[str, list[Rate]]] = defaultdict(lambda: defaultdict(list))
    for rate in rates:
        rounds[rate.work][rate.runner].append(rate)
    print("| work | figure | ggml | its fastest variant | spillway | ratio |\n|---|---|--:|---|--:|--:|")
    for work, runners in sorted(rounds.items()):
        if "spillway" not in runners or len(runners) == 1:
            print(f"| {work} | timed only by {', '.join(runners)} | | | | |")
            continue
        medians = {name: median(r.median for r in runs) for name, runs in runners.items()}
        bests = {name: max(r.best or r.median for r in runs) for name, runs in runners.items()}
        for figure, values in (("median", medians), ("best", bests)):
            ours = values.pop("spillway")
            theirs, variant = max((value, name) for name, value in values.items())
            print(f"| {work} | {figure} | {theirs:,.1f} | {variant} | {ours:,.1f} | {ours / theirs:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--model", type=Path, help="a checkpoint folder")
    choice.add_argument("--cuda", action="store_true", help="time the experts on the GPU too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--work", type=Path, default=ROOT / "build/peer", help="as given to build.py")
    parser.add_argument("--spillway", type=Path, default=ROOT / "build/bin/spillway")
    args = parser.parse_args()
    args.spillway = args.spillway.absolute()

    rates = []
    for number in range(1, args.rounds + 1):
        print(f"round {number} of {args.rounds}, {args.threads} threads", file=sys.stderr)
        for rate in model_round(args) if args.model else experts_round(args):
            print(f"  {rate.runner}: {rate.work}: {rate.median:,.1f}", file=sys.stderr)
            rates.append(rate)
    print_table(rates)


if __name__ == "__main__":
    main()
