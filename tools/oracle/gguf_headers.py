#!/usr/bin/env python3
"""Put a `synth` checkpoint of each family through llama.cpp's converter, in F32, and compare the logits.

Each header goes to tests/fixtures/gguf/NAME.json, where the tests fill it with the same checkpoint's weights.
LLAMA_CPP is a source tree, such as the one that tools/peer/build.py fetches.
"""

import argparse
import importlib
import json
import logging
import multiprocessing
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from engine import ROOT, spillway

Json = dict[str, Any]
FIXTURES = ROOT / "tests/fixtures"
LIMIT = 2e-4
KDA = {"linear_attn_config": {"num_heads": 3}}  # GGUF has one count for both kinds of heads

# Merge patches that make a fixture's config one that the converter takes.
PATCHES: dict[str, Json] = {
    "llama": {},
    "llama-linear": {},
    "qwen3-yarn": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "granitemoe": {},
    "qwen3_5_moe": {},
    "qwen4_exp": {"quantization_config": None, "text_config": {"ple_layer_ids": [3]}},
    "glm4_moe_lite": {},
    "deepseek_v32": {},
    "glm5": {},
    "glm5_next": {"text_config": KDA | {"mla_use_nope": True}},
    "hy_v4": {"quantization_config": None},
    "kimi_k3": {"text_config": {"linear_attn_config": {"num_heads": 2}}},
    "kimi_k31": {
        "text_config": {
            "linear_attn_config": {"num_heads": 3, "use_full_rank_gate": True},
            "num_key_value_heads": 3,
            "hidden_act": "situ",
            "activation_situ_beta": 4.0,
            "activation_situ_linear_beta": 25.0,
            "num_shared_experts": 1,
            "routed_scaling_factor": 1.0,
            "moe_renormalize": True,
            "moe_router_activation_func": "sigmoid",
        }
    },
    "deepseek_v4": {},
    "deepseek_v41": {"text_config": {"norm_topk_prob": True}},
}
WITH_HEAD = {"qwen3_5_moe", "qwen4_exp", "deepseek_v32", "glm5", "glm5_next"}
OPTIONS = {"qwen3_moe": ["--fuse-qkv"], "qwen3_5_moe": ["--fuse-gate-up-exps"]}


def patched(config: Json, patch: Json) -> Json:
    merged = config | {
        key: patched(config.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in patch.items()
    }
    return {key: value for key, value in merged.items() if key not in patch or value is not None}


def convert(model: Path, file: Path, options: list[str]) -> None:
    """The converter knows a tokenizer by its hash, and would round V4's weights to Q8_0."""
    config = json.loads((model / "config.json").read_text())
    converter = importlib.import_module("conversion").get_model_class(config["architectures"][0])
    converter.tensor_force_quant = lambda *_: importlib.import_module("gguf").GGMLQuantizationType.F32
    converter.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
    sys.argv[1:] = [str(model), "--outtype", "f32", "--outfile", str(file), *options]
    importlib.import_module("convert_hf_to_gguf").main()


def logits(model: Path, tokens: Path, scratch: Path) -> Any:
    spillway("logits", model, "--exact", "--tokens", tokens, "--out", scratch / "logits.npy")
    return np.load(scratch / "logits.npy")


def header(name: str, file: Path) -> str:
    """The tokenizer is left out."""
    reader = importlib.import_module("gguf").GGUFReader(file)
    architecture = reader.fields["general.architecture"].contents()
    keys = {key: field.contents() for key, field in reader.fields.items() if key.startswith(architecture)}
    tensors = {tensor.name: [int(size) for size in tensor.shape[::-1]] for tensor in reader.tensors}
    parts = {
        "patch": PATCHES[name],
        "keys": {"general.architecture": architecture} | keys,
        "tensors": tensors,
    }
    return "{" + ",\n".join(f'"{part}": {json.dumps(value)}' for part, value in parts.items()) + "}\n"


def check(name: str, scratch: Path) -> bool:
    model, file, tokens = scratch / "model", scratch / "model.gguf", FIXTURES / name / "tokens.json"
    config = patched(json.loads((FIXTURES / name / "config.json").read_text()), PATCHES[name])
    (scratch / "config.json").write_text(json.dumps(config))
    spillway("synth", scratch / "config.json", model, "--seed", 1, *["--draft-head"] * (name in WITH_HEAD))
    # In a process of its own, as the converter edits its tables for each family.
    child = multiprocessing.Process(target=convert, args=(model, file, OPTIONS.get(name, [])))
    child.start()
    child.join()
    if child.exitcode:
        return False
    (FIXTURES / "gguf" / f"{name}.json").write_text(header(name, file))
    want, got = logits(model, tokens, scratch), logits(file, tokens, scratch)
    error = (np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max()
    print(f"{name}: the worst position is off by {error:.1e}")
    return error < LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, metavar="LLAMA_CPP")
    parser.add_argument("names", nargs="*", default=list(PATCHES), metavar="NAME", help="default: all")
    args = parser.parse_args()
    sys.path[:0] = [str(args.llama_cpp), str(args.llama_cpp / "gguf-py")]
    logging.disable(logging.WARNING)
    importlib.import_module("convert_hf_to_gguf")  # once, as that takes seconds
    failed = []
    for name in args.names:
        with TemporaryDirectory() as scratch:
            if not check(name, Path(scratch)):
                failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
