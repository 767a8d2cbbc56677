#!/usr/bin/env python3
"""Hold spillway's q8 and q4 against llama.cpp's formats of the same size, by KL divergence from --exact.

ggml quantises a Llama-family checkpoint's matrices, without an importance matrix, and decodes them again.
That copy and spillway's own both run under --exact, which compares the weights alone; by default both
programs also round a matmul's inputs to int8. On both sides the embedding and the head have 8.5 bits.
"""

import argparse
import ctypes
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

# Name: ggml_type, bits a weight, and the spillway format of that size.
PEERS = {"q8_0": (8, 8.5, "q8"), "q4_0": (2, 4.5, "q4"), "iq4_nl": (20, 4.5, "q4"), "q4_K": (12, 4.5, "q4")}


def round_trip(ggml: ctypes.CDLL, name: str, matrix: torch.Tensor) -> torch.Tensor:
    values = matrix.float().numpy()
    blocks = np.empty(int(values.size * PEERS[name][1] / 8), np.uint8)
    floats, packed = ctypes.c_void_p(values.ctypes.data), ctypes.c_void_p(blocks.ctypes.data)
    start, rows, cols = map(ctypes.c_int64, (0, *values.shape))
    ggml.ggml_quantize_chunk(PEERS[name][0], floats, packed, start, rows, cols, None)
    ggml[f"dequantize_row_{name}"](packed, floats, ctypes.c_int64(values.size))
    return torch.from_numpy(values).half()


def write_copy(ggml: ctypes.CDLL, name: str, model: Path, folder: Path) -> None:
    tensors = load_file(model / "model.safetensors")
    for key, tensor in tensors.items():
        if tensor.ndim == 2:
            tensors[key] = round_trip(ggml, name if ".layers." in key else "q8_0", tensor)
    save_file(tensors, folder / "model.safetensors")
    shutil.copyfile(model / "config.json", folder / "config.json")


def log_probabilities(program: str, model: Path, scratch: Path, *options: str) -> torch.Tensor:
    files = ["--tokens", str(scratch / "ids.json"), "--out", str(scratch / "logits.npy")]
    subprocess.run([program, "logits", str(model), *files, *options], check=True, capture_output=True)
    return torch.from_numpy(np.load(scratch / "logits.npy")).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with one model.safetensors")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--formats", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--spillway", default="build/bin/spillway")
    parser.add_argument("--ggml", default="build/peer/llama/bin/libggml-base.so")
    args = parser.parse_args()
    line = json.dumps({"text": args.text.read_text()}) + "\n"
    ids = subprocess.check_output([args.spillway, "tokenize", args.model, "--jsonl"], input=line.encode())
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "ids.json").write_text(json.dumps(json.loads(ids)["ids"][: args.tokens]))
        exact = log_probabilities(args.spillway, args.model, scratch, "--exact")

        def report(title: str, model: Path, *options: str) -> None:
            got = log_probabilities(args.spillway, model, scratch, *options)
            print(f"{title:32} {(exact.exp() * (exact - got)).sum(-1).mean():.5f} nats", flush=True)

        for ours in sorted({PEERS[name][2] for name in args.formats}):
            report(f"spillway {ours}", args.model, "--dense-format", ours, "--exact")
            report(f"spillway {ours}, default arithmetic", args.model, "--dense-format", ours)
        for name in args.formats:
            write_copy(ctypes.CDLL(args.ggml), name, args.model, scratch)
            report(f"llama.cpp {name}", scratch, "--exact")


if __name__ == "__main__":
    main()
