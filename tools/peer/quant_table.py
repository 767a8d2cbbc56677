#!/usr/bin/env python3
"""Time spillway and llama.cpp on one GGUF file of random blocks for each mix of types, and print a table.

  cpu   no GPU
  ram   the trunk on the GPU. llama.cpp has all experts in RAM, and spillway room for a tenth of them in VRAM
  vram  everything on the GPU

A mix is one type for all matrices, or three: DENSE,GATE_AND_UP,DOWN, the last two for the routed experts.
Routing is the random weights' own. llama.cpp is credited with its best run. Run `make` and `build.py cuda`
first. For `cpu` alone, `build.py llama` is enough, with --peer build/peer/llama/bin.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import twin
from table import (
    Row,
    credit_peer,
    known_config,
    launch,
    parse_model,
    parse_with_peer_options,
    peer_command,
    peer_with_experts_in_ram,
    recording,
    report,
    run_json,
    vram_for_share,
    warm_prefill_rate,
)
from twin_families import FAMILIES
from twin_parts import text_part

TYPES = (
    "Q4_0 Q5_0 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K "
    "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS MXFP4"
)
SLACK = 64  # tokens of context beyond those that are timed
RIGS = ("cpu", "ram", "vram")


def write_model(args: argparse.Namespace, mix: str, path: Path) -> None:
    config = known_config(args.model.name)
    sizes = text_part(config)
    if args.model.layers:
        sizes["num_hidden_layers"] = int(args.model.layers)
    if args.model.experts:
        sizes["num_experts" if "num_experts" in sizes else "n_routed_experts"] = int(args.model.experts)
    model = FAMILIES[config["model_type"]](config)
    twin.requantise(model, *(mix.split(",") * 3)[:3])
    twin.write(model, path)


def own_flags(args: argparse.Namespace, rig: str, path: Path) -> list[object]:
    flags: list[object] = ["--backends", "cpu" if rig == "cpu" else f"{args.backend},cpu", "--draft", "off"]
    flags += ["--context", args.prompt + args.decode + SLACK]
    if rig == "ram":
        flags += ["--step", args.prompt]
        flags += ["--vram", vram_for_share(args, path, flags, 0.10)]
    return [*flags, "--prompt-tokens", args.prompt, "--decode-tokens", args.decode]


def rig_rows(args: argparse.Namespace, rig: str, mix: str, path: Path) -> Iterator[Row]:
    decode, prefill = Row(f"{mix}, {rig}: decode"), Row(f"{mix}, {rig}: prefill of {args.prompt:,}")
    with recording(decode.errors):
        command = [args.spillway, "bench", path, "--json", *own_flags(args, rig, path)]
        found = decode.reports["spillway"] = run_json(args, *command)
        model = found["model"]
        decode.ours, prefill.ours = model["decode_tok_s"], warm_prefill_rate(model, args.prompt)
        decode.remark = f"{model.get('tiers', model)['share_of_limit']:.0%} of the limit"
        if "tiers" in model:
            decode.remark += f"; from VRAM {model['tiers']['vram_hit_rate']:.1%}"
        if rig == "ram" and not args.no_peer:
            peer_with_experts_in_ram(args, path, args.prompt, decode, prefill)
        elif not args.no_peer:
            command = [
                *peer_command(args, path, decode),
                "-p",
                args.prompt,
                "-ub",
                args.prompt,
                "-n",
                args.decode,
            ]
            command += ["-dev", "none"] if rig == "cpu" else ["-ngl", 999]
            credit_peer(launch(args, *command), decode, prefill)
    yield from (decode, prefill)


def all_rows(args: argparse.Namespace) -> Iterator[Row]:
    for mix in args.mixes:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            # llama-bench would take a comma for the start of another file's name.
            words = [args.model.name, args.model.layers, args.model.experts, *mix.split(",")]
            path = Path(args.keep or scratch, "-".join(words) + ".gguf")
            if not path.exists():
                write_model(args, mix, path.with_suffix(".partial"))
                path.with_suffix(".partial").rename(path)
            for rig in args.rigs:
                yield from rig_rows(args, rig, mix, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("rigs", nargs="+", choices=RIGS)
    add("--mixes", nargs="+", default=TYPES.split(), help="default: each type alone")
    add("--model", type=parse_model, default="deepseek-v4-flash:4:32", help="default: %(default)s")
    add("--backend", choices=("cuda", "vulkan"), default="cuda", help="default: %(default)s")
    add("--prompt", type=int, default=1024, help="default: %(default)s")
    add("--decode", type=int, default=32, help="tokens to time; default: %(default)s")
    add("--scratch", type=Path, default=Path("/dev/shm"), help="default: %(default)s")
    args = parse_with_peer_options(parser, timeout=300)
    if unknown := {kind for mix in args.mixes for kind in mix.split(",")} - {*TYPES.split(), "BF16"}:
        sys.exit(f"no type {', '.join(sorted(unknown))}; choose from {TYPES} BF16")
    report(all_rows(args), args.json)


if __name__ == "__main__":
    main()
