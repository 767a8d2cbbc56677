#!/usr/bin/env python3
"""Time steps of 1 to 8,192 rows for each family, weight format and backend, and chart them.

A point is a prompt from an empty context, or a step of so many streams; the two largest of those are also
timed through the server. Its limit is the larger of two times: the weights' bytes at the memory's read rate,
and the matmuls' arithmetic at the rate of torch's BF16 GEMM on the same device. The chart has each point's
share of that, in percent. Run `make` first.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from table import (
    Model,
    add_common_options,
    parse_model,
    recording,
    run_json,
    served_rate,
    serving,
    synthesize,
)

MODELS = ("deepseek-v4-flash:8", "glm-5.3:6:32", "kimi-k3:5:32", "smollm2-1.7b")
SERVED_TOKENS = 128
SLACK = 128  # tokens of context beyond the longest prompt


@dataclass
class Line:
    title: str
    shares: dict[str, dict[int, float]]  # by work and rows


def gemm_flops(device: str) -> float:
    """The best of a second's products, since a shared machine's rate drifts."""
    side = 8192 if device == "cuda" else 4096
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    times: list[float] = []
    while len(times) < 3 or sum(times) < 1:
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


def sweep(
    args: argparse.Namespace, folder: Path, flags: list[object], flops: float
) -> dict[str, dict[int, float]]:
    config = json.loads((folder / "config.json").read_text())
    context = min(args.rows + SLACK, config.get("text_config", config)["max_position_embeddings"])
    sizes = ["--prompt-tokens", min(args.rows, context), "--context", context, "--parallel", args.streams]
    command = [args.spillway, "bench", folder, "--sweep", "--json", "--decode-tokens", 24, *sizes, *flags]
    shares: dict[str, dict[int, float]] = {}
    limits = {}  # of the steps of streams
    for point in run_json(args, *command)["sweep"]:
        limit = max(point["memory_s"], point["flops"] / flops)
        shares.setdefault(point["work"], {})[point["rows"]] = limit / point["seconds"]
        if point["work"] == "streams":
            limits[point["rows"]] = limit
    with serving(
        args, folder, [*flags, "--parallel", args.streams, "--context", 1024, "--draft", "off"]
    ) as url:
        for streams in sorted(limits)[-2:]:
            shares.setdefault("served", {})[streams] = (
                limits[streams] * served_rate(url, streams, SERVED_TOKENS) / streams
            )
    return shares


def lines(args: argparse.Namespace, errors: list[str]) -> Iterator[Line]:
    devices = {backend: "cpu" if backend == "cpu" else "cuda" for backend in args.backends}
    flops = {device: gemm_flops(device) for device in set(devices.values())}
    for device, rate in flops.items():
        print(f"torch's BF16 GEMM on {device}: {rate / 1e12:,.1f} TFLOP/s")
    for model in args.models:
        with recording(errors), tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            folder = synthesize(args, model, args.keep or Path(scratch))
            for form in args.formats:
                for backend, device in devices.items():
                    flags: list[object] = ["--dense-format", form, "--expert-format", form]
                    flags += ["--backends", backend if backend == "cpu" else f"{backend},cpu"]
                    with recording(errors):
                        yield Line(title_of(model, form, backend), sweep(args, folder, flags, flops[device]))


def title_of(model: Model, form: str, backend: str) -> str:
    return f"{model.name}{'' if form == 'native' else ' in ' + form}, {backend}"


def chart(measured: list[Line], work: str) -> Iterator[str]:
    having = [line for line in measured if work in line.shares]
    if not having:
        return
    sizes = sorted({rows for line in having for rows in line.shares[work]})
    width = max(len(line.title) for line in having)

    def row(title: str, cells: dict[int, str]) -> str:
        padded = (cells.get(rows, "").rjust(max(2, len(str(rows)))) for rows in sizes)
        return " ".join([title.ljust(width), *padded]).rstrip()

    yield "\n" + row(work, {rows: str(rows) for rows in sizes})
    for line in having:
        yield row(line.title, {rows: f"{100 * share:.0f}" for rows, share in line.shares[work].items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    models = [parse_model(text) for text in MODELS]
    add("--models", nargs="+", type=parse_model, default=models, help=f"default: {' '.join(MODELS)}")
    add("--formats", nargs="+", choices=("native", "q8", "q4"), default=["native"], help="default: native")
    add(
        "--backends",
        nargs="+",
        choices=("cuda", "hip", "vulkan", "cpu"),
        default=["cuda"],
        help="default: cuda",
    )
    add("--rows", type=int, default=8192, help="of the longest prompt; default: %(default)s")
    add("--streams", type=int, default=64, help="the most; default: %(default)s")
    add("--scratch", type=Path, default=Path("/dev/shm"), help="needs 40 GB; default: %(default)s")
    add_common_options(parser, timeout=600)
    errors: list[str] = []
    measured = list(lines(parser.parse_args(), errors))
    print(*(line for work in ("prompt", "streams", "served") for line in chart(measured, work)), sep="\n")
    sys.exit(bool(errors))


if __name__ == "__main__":
    main()
