#!/usr/bin/env python3
"""Time synthetic models on this machine's GPU, beside llama.cpp, and print a Markdown table.

Run `make` and `build.py cuda` first; for Vulkan, `build.py vulkan`, and name its folder with --peer. Each row
goes to stderr as it is measured. One that fails is reported, the others still run, and the exit status is 1.

  experts  512 tokens through 896 Kimi K3 experts, beside ggml; CUDA only
  decode   at --context tokens; the limit is a token's weight bytes over the GPU's read rate
  long     decode at --long-context tokens, against decode at --context; DeepSeek V4 only
  prefill  of --prompt tokens

llama.cpp runs a twin (twin.py) with flash attention, and is credited with its best run and batch size.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from table import (
    HERE,
    Model,
    Row,
    RunError,
    checked,
    launch,
    parse_model,
    parse_with_peer_options,
    recording,
    report,
    run_json,
    synthesize,
)

ROWS = ("experts", "decode", "long", "prefill")
# NAME:LAYERS:EXPERTS. The layers keep each model's pattern of kinds, and each checkpoint is under 20 GB.
MODELS = ("deepseek-v4-flash:22:32", "glm-5-fp8:12:32", "kimi-k3:8:32", "smollm2-1.7b")
EXPERTS, EXPERT_TOKENS = 896, 512
SLACK = 64  # tokens of context beyond those that are timed


def spillway_bench(args: argparse.Namespace, row: Row, *flags: object) -> Any:
    done = launch(args, args.spillway, "bench", *flags, "--json", *args.flags)
    row.reports["spillway"], row.reports["spillway_log"] = json.loads(checked(done)), done.stderr
    return row.reports["spillway"]


def bench_model(args: argparse.Namespace, row: Row, folder: Path, prompt: int, decode: int) -> Any:
    sizes = ["--prompt-tokens", prompt, "--decode-tokens", decode, "--context", prompt + decode + SLACK]
    return spillway_bench(args, row, folder, "--backends", f"{args.backend},cpu", *sizes)["model"]


def llama_bench(args: argparse.Namespace, row: Row, twin: Path, *flags: object) -> None:
    command = [args.peer / "llama-bench", "-m", twin, "-ngl", 999, "-fa", "on", "-o", "jsonl", "-v"]
    done = launch(args, *command, *flags)
    tests = row.reports["llama.cpp"] = [json.loads(line) for line in done.stdout.splitlines()]
    # More than two splits mean that some op other than the embedding fell back to the CPU.
    row.reports["splits"] = sorted(set(re.findall(r"graph.*: nodes = .* splits = (.*?), input", done.stderr)))
    print(f"           graph splits: {', '.join(row.reports['splits'])}", file=sys.stderr)
    if any(args.backend not in test["backends"].lower() or not test["gpu_info"] for test in tests):
        raise RunError(f"llama-bench found no {args.backend} device")
    row.theirs = max((rate for test in tests for rate in test["samples_ts"]), default=None)
    checked(done)  # last, since a batch too large for the card leaves the smaller ones valid


def experts_row(args: argparse.Namespace) -> Row:
    def milliseconds(timings: list[Any]) -> float:
        return 1e3 * min(
            t["median_s"] for t in timings if (t["backend"], t["tokens"]) == ("cuda", EXPERT_TOKENS)
        )

    row = Row(f"{EXPERTS} Kimi K3 experts, {EXPERT_TOKENS} tokens", "ms")
    with recording(row.errors):
        row.ours = milliseconds(spillway_bench(args, row, "--backends", "cuda")["all_experts"])
    if not args.no_peer:
        with recording(row.errors):
            row.reports["ggml"] = run_json(args, args.peer / "experts", "cuda", 1, EXPERTS)
            row.theirs = milliseconds(row.reports["ggml"])
    return row


def decode_row(args: argparse.Namespace, title: str, folder: Path, twin: Path | None) -> Row:
    row = Row(f"{title}: decode at {args.context:,}")
    with recording(row.errors):
        model = bench_model(args, row, folder, args.context, args.decode)
        row.ours = model["decode_tok_s"]
        limit = row.reports["spillway"][args.backend]["memory_gb_s"]
        row.remark = f"{model['weight_bytes_per_token'] / 1e9:.1f} GB a token, "
        row.remark += f"{model['share_of_limit']:.0%} of {limit:,.0f} GB/s"
    if twin:
        with recording(row.errors):
            llama_bench(args, row, twin, "-p", 0, "-n", args.decode, "-d", args.context, "-r", 3)
    return row


def long_row(args: argparse.Namespace, title: str, folder: Path, short: Row) -> Row:
    row = Row(f"{title}: decode at {args.long_context:,}")
    with recording(row.errors):
        row.ours = rate = bench_model(args, row, folder, args.long_context, args.decode)["decode_tok_s"]
        if short.ours:
            row.remark = f"{rate / short.ours:.2f} of the rate at {args.context:,}"
    return row


def prefill_row(args: argparse.Namespace, title: str, folder: Path, twin: Path | None) -> Row:
    config = json.loads((folder / "config.json").read_text())
    # bench decodes after the prompt, which a model's longest sequence must leave room for.
    prompt = min(args.prompt, config.get("text_config", config)["max_position_embeddings"] - 2 * SLACK)
    row = Row(f"{title}: prefill of {prompt:,}")
    with recording(row.errors):
        model = bench_model(args, row, folder, prompt, 1)
        row.ours = model["prefill_tok_s"]
        row.remark = f"{model['prefill_tflop_s']:,.0f} TFLOP/s"
    if twin:
        with recording(row.errors):
            llama_bench(args, row, twin, "-p", prompt, "-n", 0, "-b", prompt, "-ub", args.ubatch, "-r", 2)
    return row


def model_rows(args: argparse.Namespace, model: Model) -> Iterator[Row]:
    is_long = "long" in args.rows and model.name.startswith("deepseek-v4")
    if not (is_long or {"decode", "prefill"} & set(args.rows)):
        return
    title, twin = model.title(), None
    files = Row(f"{title}: writing the files")
    with recording(files.errors), tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        folder = synthesize(args, model, args.keep or Path(scratch))
        if not args.no_peer:
            with recording(files.errors):
                checked(launch(args, sys.executable, HERE / "twin.py", folder, f"{scratch}/twin.gguf"))
                twin = Path(scratch, "twin.gguf")
        if is_long or "decode" in args.rows:
            yield (short := decode_row(args, title, folder, twin))
        if "prefill" in args.rows:
            yield prefill_row(args, title, folder, twin)
        if is_long:
            yield long_row(args, title, folder, short)
    if files.errors:
        yield files


def all_rows(args: argparse.Namespace) -> Iterator[Row]:
    if "experts" in args.rows and args.backend == "cuda":
        yield experts_row(args)
    for model in args.models:
        yield from model_rows(args, model)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=ROWS, help="default: all")
    add(
        "--models",
        nargs="+",
        type=parse_model,
        default=[parse_model(text) for text in MODELS],
        metavar="NAME[:LAYERS[:EXPERTS]]",
        help=f"default: {' '.join(MODELS)}",
    )
    add("--backend", choices=("cuda", "vulkan"), default="cuda", help="default: %(default)s")
    add("--context", type=int, default=4096, help="default: %(default)s")
    add("--long-context", type=int, default=131072, help="default: %(default)s")
    add("--prompt", type=int, default=8192, help="default: %(default)s")
    add("--decode", type=int, default=64, help="tokens to time; default: %(default)s")
    add("--ubatch", default="2048,8192", help="llama.cpp's batch sizes for prefill; default: %(default)s")
    add("--scratch", type=Path, default=Path("/dev/shm"), help="needs 40 GB; default: %(default)s")
    add("flags", nargs="*", help="after --, more options for `spillway bench`")
    return parse_with_peer_options(parser, timeout=180)


def main() -> None:
    args = parse_arguments()
    report(all_rows(args), args.json)


if __name__ == "__main__":
    main()
