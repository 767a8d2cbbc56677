#!/usr/bin/env python3
"""Write a GGUF twin of a `spillway synth` checkpoint, for llama-bench. Only its config.json is read.

The twin has the same shapes, and the types that llama.cpp's converter would give the real model: MXFP4 for
MXFP4, Q8_0 for block FP8, BF16 for the other matrices. Its values are random, its n-gram tables
are small, and it has no tokenizer.
"""

import argparse
import json
import math
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from twin_families import FAMILIES
from twin_parts import Tensor, Twin, block_of

# A tensor repeats a run of this many random blocks. It is prime, so that no two rows start alike.
PERIOD = 262_139
# Where a block has its F16 factor, if not at its start. In these three, a factor for the minimums follows.
FACTOR_OFFSETS = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}
HAVE_MINIMUMS = ("Q2_K", "Q4_K", "Q5_K")
WIDE_KEYS = ("ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes")


def requantise(t: Twin, dense: str, gate_and_up: str, down: str) -> None:
    """As llama-quantize does, this leaves routers and floats alone, and takes Q8_0 where no block fits."""
    for x in t.tensors:
        if x.kind in ("F32", "I32") or "ffn_gate_inp" in x.name:
            continue
        kind = down if "down_exps" in x.name else gate_and_up if "_exps" in x.name else dense
        x.kind = "Q8_0" if x.shape[-1] % block_of(kind)[0] else kind


def decode_with(blocks: NDArray[np.uint8], kind: str, factor: float, minimum: float) -> NDArray[np.float32]:
    """Gives the blocks these factors, and returns the values of the first few."""
    halves = np.array([factor, minimum], "<f2")
    if kind == "MXFP4":
        blocks[:, 0] = 127 + round(math.log2(factor))
    elif kind == "IQ1_M":  # a nibble of the factor in every other one of the last bytes
        nibbles = halves.view("<u2")[0] >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        first, size = FACTOR_OFFSETS.get(kind, 0), 4 if kind in HAVE_MINIMUMS else 2
        blocks[:, first : first + size] = halves.view(np.uint8)[:size]
    return np.asarray(gguf.dequantize(blocks[:1024], gguf.GGMLQuantizationType[kind]), np.float32)


def random_run(tensor: Tensor, random: np.random.Generator) -> bytes:
    """The bytes that the tensor repeats."""
    if tensor.ids_below:  # a row counts up from a random id, so its ids differ
        first = random.integers(tensor.ids_below, size=(tensor.shape[0], 1))
        return ((first + np.arange(tensor.shape[1])) % tensor.ids_below).astype("<i4").tobytes()
    size = block_of(tensor.kind)[1]
    count = min(PERIOD, tensor.nbytes // size)
    if tensor.kind in ("F32", "BF16"):
        values = (tensor.mean + tensor.deviation * random.standard_normal(count)).astype("<f4")
        return (values if tensor.kind == "F32" else values.view("<u2")[1::2]).tobytes()
    blocks = random.integers(256, size=(count, size), dtype=np.uint8)
    sample, minimum = blocks[:1024].copy(), 0.0
    if tensor.kind in HAVE_MINIMUMS:  # it makes the mean 0
        minimum = float(
            decode_with(sample, tensor.kind, 1, 0).mean() / -decode_with(sample, tensor.kind, 0, 1).mean()
        )
    factor = tensor.deviation / float(decode_with(sample, tensor.kind, 1, minimum).std())
    decode_with(blocks, tensor.kind, factor, factor * minimum)
    return blocks.tobytes()


def write_header(t: Twin, path: Path) -> None:
    writer = gguf.GGUFWriter(path, t.arch)
    writer.add_tokenizer_model("none")
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in t.keys.items():
        if key in WIDE_KEYS:
            writer.add_key_value(
                f"{t.arch}.{key}", value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
            )
        else:
            adders[type(value)](f"{t.arch}.{key}", value)
    for tensor in t.tensors:
        kind = gguf.GGMLQuantizationType[tensor.kind]
        writer.add_tensor_info(tensor.name, tensor.shape, np.float32, tensor.nbytes, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def padded(size: int) -> int:
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT


def write(t: Twin, path: Path) -> None:
    write_header(t, path)
    starts = list(accumulate((padded(x.nbytes) for x in t.tensors), initial=padded(path.stat().st_size)))
    file = np.memmap(path, np.uint8, "r+", shape=starts[-1])  # write() would let in one thread at a time

    def fill(tensor: Tensor, first: int) -> None:
        run = np.frombuffer(random_run(tensor, np.random.default_rng(first)), np.uint8)
        for done in range(0, tensor.nbytes, len(run)):
            piece = run[: tensor.nbytes - done]
            file[first + done : first + done + len(piece)] = piece

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(fill, t.tensors, starts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a folder written by `spillway synth`")
    parser.add_argument("gguf", type=Path, help="the file to write; it must not exist")
    args = parser.parse_args()
    try:
        config = json.loads((args.checkpoint / "config.json").read_text())
        if config["model_type"] not in FAMILIES:
            sys.exit(f"there is no twin for {config['model_type']}, only for {', '.join(FAMILIES)}")
        twin = FAMILIES[config["model_type"]](config)
        size, free = sum(t.nbytes for t in twin.tensors), shutil.disk_usage(args.gguf.parent).free
        if size > free:
            sys.exit(f"{args.gguf} needs {size / 1e9:.1f} GB, and {free / 1e9:.1f} are free")
        args.gguf.touch(exist_ok=False)
        write(twin, args.gguf)
    except KeyError as error:
        sys.exit(f"{args.checkpoint}/config.json lacks {error}")
    except (OSError, json.JSONDecodeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
