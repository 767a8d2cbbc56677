#!/usr/bin/env python3
"""Time synthetic models whose experts lie in several tiers, and print a Markdown table.

  ram       DeepSeek V4 Flash: the trunk and 10% of the experts in VRAM, the rest in RAM
  glm-ram   the same for GLM-5.3
  kimi-ram  the same for Kimi K3
  qwen-ram, glm-flash-ram, v41-ram, hy4-ram, k31-ram
            the same for Qwen3.8-Flash-Next, GLM-5.3-Flash, V4.1, Hy4 and Kimi K3.1, with fewer experts
  drive     V4 Flash as in `ram`, with RAM for 35% of the experts
  kimi      Kimi K3: the trunk in VRAM, and RAM for 11% of the experts
  cpu       V4 Flash without a GPU, with RAM for a quarter of the model
  streams   V4 Flash as in `ram`, with 4 and 8 streams
  prompts   V4 Flash under --vram 9G: prompts of several lengths
  split     V4 Flash under --vram 9G, on one device and on two of half the size

All rigs but the last three have these --rows:

  replayed    decode with replayed routing
  cold        a prompt with empty caches; it needs a GPU
  unreplayed  decode and a shorter prompt, with the weights' own routing. llama.cpp runs beside all but
              glm-ram and kimi-ram. The rigs with a GPU and a drive do not have this row
  served      an answer through `run` and `serve`, if all experts are in memory

Run `make` and `build.py cuda` first. For `cpu` alone, `build.py llama` is enough, with --peer
build/peer/llama/bin.
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from table import (
    HERE,
    ROOT,
    Model,
    Row,
    checked,
    credit_peer,
    launch,
    parse_with_peer_options,
    peer_command,
    peer_with_experts_in_ram,
    plan,
    recording,
    report,
    served_rate,
    serving,
    synthesize,
    vram_for_share,
    warm_prefill_rate,
)

SHORT_PROMPT = 64
ROWS = ("replayed", "cold", "unreplayed", "served")


@dataclass
class Rig:
    model: str
    vram_share: float | None  # of the experts; None for no GPU
    ram_share: float | None  # of the experts, or without a GPU of the model; None for all
    decode_tokens: int
    has_peer: bool = False
    layers: str = ""  # if not those of --layers
    experts: str = ""  # if not all
    prompt: int = 1024  # unreplayed. With fewer experts it is as much shorter, so each gets as many tokens

    def shape(self, args: argparse.Namespace) -> Model:
        return Model(self.model, self.layers or args.layers, self.experts)


RIGS = {
    "ram": Rig("deepseek-v4-flash", 0.10, None, 256, True),
    "glm-ram": Rig("glm-5.3", 0.10, None, 128, layers="6"),
    "kimi-ram": Rig("kimi-k3", 0.10, None, 128, layers="3"),
    "qwen-ram": Rig("qwen3.8-flash-next-fp8", 0.10, None, 256, True, layers="8", experts="256", prompt=512),
    "glm-flash-ram": Rig("glm-5.3-flash", 0.10, None, 128, True, layers="8", experts="72", prompt=256),
    "v41-ram": Rig("deepseek-v4.1-flash", 0.10, None, 256, True, layers="8", experts="96", prompt=256),
    "hy4-ram": Rig("hy4-preview-fp8", 0.10, None, 128, True, layers="4", experts="64", prompt=256),
    "k31-ram": Rig("kimi-k3.1-pro", 0.10, None, 128, True, layers="4", experts="224", prompt=256),
    "drive": Rig("deepseek-v4-flash", 0.10, 0.35, 160),
    "kimi": Rig("kimi-k3", 0, 0.11, 48, layers="4"),
    "cpu": Rig("deepseek-v4-flash", None, 0.25, 96, True, prompt=SHORT_PROMPT),
    "streams": Rig("deepseek-v4-flash", 0.10, None, 96),
    "prompts": Rig("deepseek-v4-flash", None, None, 1),
    "split": Rig("deepseek-v4-flash", None, None, 256),
}


def budgets(args: argparse.Namespace, rig: Rig, folder: Path, prompt: int) -> list[object]:
    """The options that give each tier its share, for a prompt of one step."""
    flags: list[object] = ["--step", prompt, "--context", prompt + rig.decode_tokens, "--draft", "off"]
    flags += ["--backends", "cpu" if rig.vram_share is None else "cuda,cpu"]
    if rig.vram_share is None:
        return [*flags, "--ram", int(plan(args, folder, flags)["weight_bytes"] * (rig.ram_share or 1))]
    flags += ["--vram", vram_for_share(args, folder, flags, rig.vram_share)]
    if not rig.ram_share:
        return flags
    found = plan(args, folder, flags)
    experts = sum(found["experts"].values())
    ram = found["ram_bytes"] - found["experts"]["ram_bytes"] - found["trunk"]["ram_bytes"] + experts // 2
    ram += int(experts * rig.ram_share) - plan(args, folder, [*flags, "--ram", ram])["experts"]["ram_bytes"]
    return [*flags, "--ram", ram]


def capped(args: argparse.Namespace, flags: list[object], files: list[Path]) -> list[str]:
    """The words that hold a program to the RAM that spillway is given, its page cache included."""
    if not args.cap or "--vram" in flags:
        return []
    for path in files:  # pages that are cached already would escape the cap
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return [word.replace("{}", str(flags[flags.index("--ram") + 1])) for word in shlex.split(args.cap)]


def bench(args: argparse.Namespace, row: Row, folder: Path, flags: list[object]) -> Any:
    cap = capped(args, flags, list(folder.iterdir()))
    done = launch(args, *cap, args.spillway, "bench", folder, "--json", *flags)
    row.reports["spillway"], row.reports["spillway_log"] = json.loads(checked(done)), done.stderr
    return row.reports["spillway"]["model"]


def decode_row(args: argparse.Namespace, row: Row, folder: Path, flags: list[object]) -> Row:
    with recording(row.errors):
        model = bench(args, row, folder, flags)
        tiers, row.ours = model["tiers"], model["decode_tok_s"]
        row.remark = f"{tiers['share_of_limit']:.0%} of the limit; from VRAM {tiers['vram_hit_rate']:.1%}"
        row.remark += f", RAM {tiers['ram_hit_rate']:.1%}, the drive {tiers['miss_rate']:.1%}"
        if "lru_hit_rate" in tiers:
            row.remark += f" (an LRU misses {1 - tiers['lru_hit_rate']:.1%})"
            row.remark += f"; planned {model['expected_decode_tok_s']:.1f} tok/s"
    return row


def prefill_row(args: argparse.Namespace, name: str, folder: Path) -> Row:
    row = Row(f"{name}: a cold prompt of {args.prompt:,}")
    with recording(row.errors):
        flags = budgets(args, RIGS[name], folder, args.prompt)
        model = bench(args, row, folder, [*flags, "--prompt-tokens", args.prompt, "--decode-tokens", 1])
        alone = {part: model[f"prefill_{part}_s"] for part in ("drive", "bus", "gpu")}
        row.ours = model["prefill_tok_s"]
        row.remark = f"{model['prefill_s'] / max(alone.values()):.2f} times the slowest of "
        row.remark += ", ".join(f"{part} {seconds:.2f} s" for part, seconds in alone.items())
    return row


def add_peer(args: argparse.Namespace, row: Row, prefill: Row, folder: Path, flags: list[object]) -> None:
    on_gpu = "--vram" in flags
    home = "/dev/shm" if on_gpu else args.scratch
    with recording(row.errors), tempfile.TemporaryDirectory(dir=home) as scratch:
        twin = Path(scratch, "twin.gguf")
        checked(launch(args, sys.executable, HERE / "twin.py", folder, twin))
        if on_gpu:
            peer_with_experts_in_ram(args, twin, int(str(flags[flags.index("--step") + 1])), row, prefill)
        else:  # if it repacked the experts, it would copy them to memory that they do not fit
            command = [*peer_command(args, twin, row), "-p", 0, "-n", 32, "--repack", 0]
            credit_peer(launch(args, *capped(args, flags, [twin]), *command), row, prefill)


def unreplayed_rows(args: argparse.Namespace, name: str, folder: Path) -> Iterator[Row]:
    rig = RIGS[name]
    prompt = rig.prompt
    flags = budgets(args, rig, folder, prompt)
    flags += ["--prompt-tokens", prompt, "--decode-tokens", rig.decode_tokens, "--replay", "off"]
    decode = decode_row(args, Row(f"{name}: decode, unreplayed"), folder, flags)
    prefill = Row(f"{name}: prefill of {prompt:,}")
    if decode.ours:
        prefill.ours = warm_prefill_rate(decode.reports["spillway"]["model"], prompt)
    if rig.has_peer and not args.no_peer:
        add_peer(args, decode, prefill, folder, flags)
    yield from (decode, prefill)


def run_row(args: argparse.Namespace, name: str, folder: Path, flags: list[object]) -> Row:
    row = Row(f"{name}: through run")
    with recording(row.errors):
        sampling = ["--max-tokens", RIGS[name].decode_tokens - 8, "--temperature", 100, "--seed", 1]
        room = ["--context", 1024]  # K3's chat format alone takes 260 tokens of a synthetic vocabulary
        done = launch(args, args.spillway, "run", folder, "Hello", "--json", *sampling, *flags, *room)
        row.reports["spillway"] = json.loads(checked(done))
        row.ours = row.reports["spillway"]["decode_tok_s"]
    return row


def served_row(args: argparse.Namespace, name: str, folder: Path, flags: list[object]) -> Row:
    row = Row(f"{name}: through serve")
    with recording(row.errors), serving(args, folder, flags) as url:
        row.ours = served_rate(url, 1, RIGS[name].decode_tokens - 8)
    return row


def stream_rows(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    rig = RIGS["streams"]
    flags = [*budgets(args, rig, folder, 2 * SHORT_PROMPT), "--prompt-tokens", SHORT_PROMPT]
    for streams in (4, 8):
        more = ["--decode-tokens", rig.decode_tokens, "--parallel", streams]
        yield decode_row(args, Row(f"streams: {streams}, together"), folder, [*flags, *more])


def prompt_rows(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    for tokens in (64, 256, 1024, 16384):
        row = Row(f"prompts: {tokens:,} tokens")
        with recording(row.errors):
            flags: list[object] = ["--vram", "9G", "--draft", "off", "--prompt-tokens", tokens]
            model = bench(args, row, folder, [*flags, "--decode-tokens", 64])
            row.ours = tokens / model["warm_prefill_s"]
            row.remark = f"{model['warm_prefill_s']:.3f} s, and {model['prefill_s']:.3f} cold; "
            row.remark += f"the best split of its experts {model['warm_prefill_split_s']:.3f}, "
            row.remark += f"and the GPU alone {model['prefill_gpu_s']:.3f}"
        yield row


def split_rows(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    flags: list[object] = ["--draft", "off", "--prompt-tokens", SHORT_PROMPT]
    flags += ["--decode-tokens", RIGS["split"].decode_tokens]
    for gpus, vram in (("0", "9G"), ("0,0", "4608M")):
        yield decode_row(args, Row(f"split: --gpu {gpus}"), folder, [*flags, "--gpu", gpus, "--vram", vram])


def rig_rows(args: argparse.Namespace, name: str, folder: Path) -> Iterator[Row]:
    if rows := {"streams": stream_rows, "prompts": prompt_rows, "split": split_rows}.get(name):
        yield from rows(args, folder)
        return
    rig = RIGS[name]
    budget = budgets(args, rig, folder, SHORT_PROMPT)
    flags = [*budget, "--prompt-tokens", SHORT_PROMPT, "--decode-tokens", rig.decode_tokens]
    if "replayed" in args.rows:
        yield decode_row(args, Row(f"{name}: decode"), folder, flags)
    if "cold" in args.rows and rig.vram_share is not None:
        yield prefill_row(args, name, folder)
    if "unreplayed" in args.rows and (rig.has_peer or rig.ram_share is None):
        yield from unreplayed_rows(args, name, folder)
    if "served" in args.rows and rig.ram_share is None:
        yield run_row(args, name, folder, budget)
        yield served_row(args, name, folder, budget)


def all_rows(args: argparse.Namespace) -> Iterator[Row]:
    for model in dict.fromkeys(RIGS[name].shape(args) for name in args.rigs):
        failure = Row(f"{model.title()}: setting up")
        with recording(failure.errors), tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            folder = synthesize(args, model, args.keep or Path(scratch))
            os.sync()
            for name in args.rigs:
                if RIGS[name].shape(args) == model:
                    yield from rig_rows(args, name, folder)
        if failure.errors:
            yield failure


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("rigs", nargs="+", choices=RIGS)
    add("--rows", nargs="+", choices=ROWS, default=ROWS, help="default: all")
    add("--layers", default="8", help="of V4 Flash, 3.6 GB each; default: %(default)s")
    add("--prompt", type=int, default=8192, help="the cold one's tokens; default: %(default)s")
    add(
        "--cap",
        help="for `cpu`, a command that caps another at {} bytes: 'systemd-run --scope -p MemoryMax={}'",
    )
    add("--scratch", type=Path, default=ROOT / "build", help="on the drive to be timed; default: %(default)s")
    return parse_with_peer_options(parser, timeout=300)


def main() -> None:
    args = parse_arguments()
    report(all_rows(args), args.json)


if __name__ == "__main__":
    main()
