"""Reads a safetensors checkpoint folder with numpy alone."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# numpy lacks the small floats, so BF16 is held as uint16, E4M3 as a raw byte and E8M0 as uint8.
STORAGE = {
    "BF16": "<u2",
    "F16": "<f2",
    "F32": "<f4",
    "F8_E4M3": "V1",
    "F8_E8M0": "u1",
    "I8": "i1",
    "I32": "<i4",
    "I64": "<i8",
    "U8": "u1",
}
FP8_BLOCK, MX_GROUP = 128, 32
E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
E4M3_SIZES = [(m / 8 + (e > 0)) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)]
E4M3 = np.array([sign * size for sign in (1, -1) for size in [*E4M3_SIZES[:-1], np.nan]])


def map_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """The file's tensors as stored."""
    file = np.memmap(path, np.uint8, "r")
    start = 8 + int(file[:8].view("<u8")[0])
    header = json.loads(file[8:start].tobytes())
    header.pop("__metadata__", None)
    return {
        name: file[start:][slice(*entry["data_offsets"])]
        .view(STORAGE[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in header.items()
        if entry["dtype"] in STORAGE
    }


def widen(stored: NDArray[Any]) -> Array:
    if stored.dtype == STORAGE["F8_E4M3"]:
        return E4M3[stored.view(np.uint8)]
    if stored.dtype == STORAGE["F8_E8M0"]:  # a float32's exponent field
        stored = (stored.astype(np.uint32) << 23).view(np.float32)
    if stored.dtype == STORAGE["BF16"]:
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    return np.array(stored, np.float64)


def decode_mxfp4(packed: NDArray[np.uint8], scales: NDArray[np.uint8]) -> Array:
    """Low nibble first; 32 columns share a scale."""
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    return E2M1[codes] * widen(scales).repeat(MX_GROUP, axis=1)[:, : codes.shape[1]]


def decode_fp8(codes: NDArray[Any], scales: NDArray[Any]) -> Array:
    """A block shares a scale; the last one on either axis may be partial."""
    for sides in ((FP8_BLOCK, FP8_BLOCK), (1, MX_GROUP), (MX_GROUP, MX_GROUP)):
        blocks = [np.arange(size) // side for size, side in zip(codes.shape, sides, strict=True)]
        if scales.shape == tuple(block[-1] + 1 for block in blocks):
            return widen(codes) * widen(scales)[np.ix_(*blocks)]
    raise ValueError(f"scales of {scales.shape} do not fit codes of {codes.shape}")


class Checkpoint:
    """Tensors by name, without `language_model.` in it, decoded to float64 at each use."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        shards = (
            json.loads(index.read_text())["weight_map"].values() if index.exists() else ["model.safetensors"]
        )
        self.stored = {
            name.replace("language_model.", ""): tensor
            for shard in set(shards)
            for name, tensor in map_tensors(folder / shard).items()
        }

    def tensor(self, name: str) -> Array:
        return widen(self.stored[name])

    def weight(self, module: str, rows: slice | list[int] = slice(None)) -> Array:
        if (packed := self.stored.get(f"{module}.weight_packed")) is not None:
            return decode_mxfp4(packed[rows], self.stored[f"{module}.weight_scale"][rows])
        weight = self.stored[f"{module}.weight"]
        if weight.dtype == STORAGE["I8"]:
            return decode_mxfp4(weight[rows].view(np.uint8), self.stored[f"{module}.scale"][rows])
        if weight.dtype == STORAGE["F8_E4M3"]:
            names = (f"{module}.{scale}" for scale in ("scale", "weight_scale", "weight_scale_inv"))
            return decode_fp8(weight, next(self.stored[name] for name in names if name in self.stored))[rows]
        return widen(weight[rows])

    def expert(self, at: str, e: int) -> list[Array]:
        """The gate, up and down matrices of one of the experts at `at`, stacked or stored one by one."""
        if at + "gate_up_proj" not in self.stored:
            return [self.weight(f"{at}{e}.{name}_proj") for name in ("gate", "up", "down")]
        gate_up, down = (
            decode_fp8(self.stored[name][e], self.stored[name + "_scale"][e])
            if name + "_scale" in self.stored
            else widen(self.stored[name][e])
            for name in (at + "gate_up_proj", at + "down_proj")
        )
        return [*np.split(gate_up, 2), down]
