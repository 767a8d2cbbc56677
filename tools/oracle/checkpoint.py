"""Reads a safetensors checkpoint folder with numpy alone."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

STORAGE = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "I32": "<i4", "U8": "u1"}
E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def map_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """The file's tensors as stored; BF16 comes as uint16."""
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
    if stored.dtype == np.uint16:
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    return np.array(stored, np.float64)


def decode_mxfp4(packed: NDArray[np.uint8], scales: NDArray[np.uint8]) -> Array:
    """Low nibble first; 32 columns share a scale byte, which is a float32's exponent field."""
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    factors = widen((scales.astype(np.uint32) << 23).view(np.float32))
    return E2M1[codes] * factors.repeat(32, axis=1)[:, : codes.shape[1]]


class Checkpoint:
    """Tensors by name, without the `language_model.` prefix, decoded to float64 at each use."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        shards = (
            json.loads(index.read_text())["weight_map"].values() if index.exists() else ["model.safetensors"]
        )
        self.stored = {
            name.removeprefix("language_model."): tensor
            for shard in set(shards)
            for name, tensor in map_tensors(folder / shard).items()
        }

    def tensor(self, name: str) -> Array:
        return widen(self.stored[name])

    def weight(self, module: str, rows: slice | list[int] = slice(None)) -> Array:
        if (packed := self.stored.get(f"{module}.weight_packed")) is not None:
            return decode_mxfp4(packed[rows], self.stored[f"{module}.weight_scale"][rows])
        return widen(self.stored[f"{module}.weight"][rows])
