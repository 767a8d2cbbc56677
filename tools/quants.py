#!/usr/bin/env python3
"""Writes what spillway takes from the gguf package (pip install gguf):

c/format/codebooks.inc            the codebooks of the IQ formats
tests/backend/quant_digests.inc   for each type, a digest of the values that the package gives random blocks
"""

from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent
CODEBOOKS = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S"]
TYPES = [*CODEBOOKS, "IQ1_M", "IQ4_NL", "IQ4_XS", "MXFP4", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
TYPES += ["Q4_0", "Q5_0", "Q8_0"]
TESTED_VALUES = 1 << 19  # enough to meet every entry of every codebook


def entries(name: str) -> NDArray[np.int64]:
    """An entry's nibbles 0, 2, 1 and 3 are for columns 0 to 3, and their upper halves for 4 to 7."""
    kind = getattr(quants, name)
    kind.init_grid()
    levels = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    nibbles = levels if levels.shape[1] == 4 else levels[:, :4] | levels[:, 4:] << 2
    return (nibbles << [0, 8, 4, 12]).sum(axis=1)


def codebooks() -> Iterator[str]:
    for name in CODEBOOKS:
        numbers = [f"{entry:#06x}," for entry in entries(name)]
        yield f"// {name.lower().replace('_', '')}_grid"
        yield from ("".join(numbers[i : i + 16]) for i in range(0, len(numbers), 16))


def mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """As in tests/backend/quants_test.cpp."""
    for _ in range(2):
        numbers = numbers * np.uint64(0x9E3779B97F4A7C15)
        numbers ^= numbers >> np.uint64(32)
    return numbers


def digests() -> Iterator[str]:
    for name in TYPES:
        kind = GGMLQuantizationType[name]
        cols, size = GGML_QUANT_SIZES[kind]
        blocks = mixed(np.arange(TESTED_VALUES // cols * size, dtype=np.uint64)).astype(np.uint8)
        with np.errstate(all="ignore"):
            values = quants.dequantize(blocks, kind)
        # Zeros of either sign count alike, and so do all values that are not finite.
        bits = np.where(np.isfinite(values), values + np.float32(0), np.float32("inf")).view(np.uint32)
        digest = mixed(np.arange(TESTED_VALUES, dtype=np.uint64) << np.uint64(32) | bits).sum()
        yield f'{{"{name}", {kind.value}, {cols}, {size}, {digest:#018x}}},'


def write(path: str, source: str, lines: Iterator[str]) -> None:
    head = f"// Written by tools/quants.py from gguf {version('gguf')}{source}."
    (ROOT / path).write_text("\n".join([head, *lines, ""]))


write(
    "c/format/codebooks.inc", ": the grids of ggml-common.h, by the ggml authors (MIT licence)", codebooks()
)
write("tests/backend/quant_digests.inc", "", digests())
