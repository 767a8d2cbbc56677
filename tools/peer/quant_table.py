#!/usr/bin/env python3
"""Time spillway and llama.cpp on one GGUF file of random blocks for each mix of types, and print a table.

  cpu   no GPU
  ram   the trunk on the GPU. llama.cpp has all experts in RAM, and spillway room for a tenth of them in VRAM
  vram  everything on the GPU

A mix is one type for all matrices, or three: DENSE,GATE_AND_UP,DOWN, the last two for the routed experts.
Routing is the random weights' own. llama.cpp is credited with its best run. Run `make`, and `build.py cuda`
or `build.py llama`, first.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import twin
from table import ROOT, Row, checked, launch, parse_model, parse_with_peer_options, recording, report
from twin_families import FAMILIES
from twin_parts import Config, text_part

TYPES = (
    "Q4_0 Q5_0 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K "
    "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS MXFP4"
)
SLACK = 64  # tokens of context beyond those that are timed
PEER_FLAGS = {"cpu": ["-ngl", 0], "ram": ["-ngl", 999, "--n-cpu-moe", 999], "vram": ["-ngl", 999]}


def merged(config: Config, patch: Config) -> Config:
    return config | {
        k: merged(config.get(k) or {}, v) if isinstance(v, dict) else v for k, v in patch.items()
    }


def known_config(name: str) -> Config:
    manifest = json.loads((ROOT / f"models/{name}.json").read_text())
    return merged(known_config(manifest["like"]) if "like" in manifest else {}, manifest.get("config", {}))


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
        plan = json.loads(checked(launch(args, args.spillway, "plan", path, "--json", *flags)))
        flags += ["--vram", plan["vram_bytes"] + (1 << 30) - sum(plan["experts"].values()) * 9 // 10]
    return [*flags, "--prompt-tokens", args.prompt, "--decode-tokens", args.decode]


def rig_rows(args: argparse.Namespace, rig: str, mix: str, path: Path) -> Iterator[Row]:
    decode, prefill = Row(f"{mix}, {rig}: decode"), Row(f"{mix}, {rig}: prefill of {args.prompt:,}")
    with recording(decode.errors):
        command = [args.spillway, "bench", path, "--json", *own_flags(args, rig, path)]
        found = decode.reports["spillway"] = json.loads(checked(launch(args, *command)))
        model = found["model"]
        decode.ours, prefill.ours = model["decode_tok_s"], model["prefill_tok_s"]
        decode.remark = f"{model.get('tiers', model)['share_of_limit']:.0%} of the limit"
        if not args.no_peer:
            command = [args.peer / "llama-bench", "-m", path, "-fa", "on", "-t", found["threads"], "-r", 2]
            command += ["-p", args.prompt, "-ub", args.prompt, "-n", args.decode, "-o", "jsonl"]
            for test in map(json.loads, checked(launch(args, *command, *PEER_FLAGS[rig])).splitlines()):
                (decode if test["n_gen"] else prefill).theirs = max(test["samples_ts"])
    yield from (decode, prefill)


def all_rows(args: argparse.Namespace) -> Iterator[Row]:
    for mix in args.mixes:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            path = Path(scratch, "model.gguf")
            write_model(args, mix, path)
            for rig in args.rigs:
                yield from rig_rows(args, rig, mix, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("rigs", nargs="+", choices=PEER_FLAGS)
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
