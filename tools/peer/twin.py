#!/usr/bin/env python3
"""Write a GGUF twin of a `spillway synth` checkpoint, for llama-bench. Only its config.json is read.

The twin has the same shapes, and the types that llama.cpp's converter would give the real model: MXFP4 for
MXFP4, Q8_0 for block FP8, BF16 for the other matrices. Its values are random, and it has no tokenizer.
"""

import argparse
import json
import math
import os
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Config = dict[str, Any]
SIGMOID, SQRT_SOFTPLUS = 2, 4  # values of expert_gating_func
# A tensor repeats a run of this many random blocks. It is prime, so that no two rows start alike.
PERIOD = 262_139
# Where a block has its F16 factor, if not at its start. In these three, a factor for the minimums follows.
FACTOR_OFFSETS = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}
HAVE_MINIMUMS = ("Q2_K", "Q4_K", "Q5_K")


def block_of(kind: str) -> tuple[int, int]:
    """Its values and its bytes."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return values, size


@dataclass
class Tensor:
    name: str
    shape: tuple[int, ...]  # columns last
    kind: str
    mean: float = 0
    deviation: float = 0
    ids_below: int = 0

    @property
    def nbytes(self) -> int:
        values, size = block_of(self.kind)
        return math.prod(self.shape) // values * size


@dataclass
class Twin:
    arch: str
    keys: Config = field(default_factory=dict)
    tensors: list[Tensor] = field(default_factory=list)

    def matrix(self, name: str, *shape: int, kind: str = "BF16") -> None:
        self.tensors.append(Tensor(f"{name}.weight", shape, kind, deviation=shape[-1] ** -0.5))

    def floats(self, name: str, *shape: int, mean: float = 0, deviation: float = 0.02) -> None:
        self.tensors.append(Tensor(name, shape, "F32", mean, deviation))

    def gain(self, name: str, width: int) -> None:
        self.floats(f"{name}.weight", width, mean=1)

    def mlp(self, pattern: str, width: int, hidden: int, kind: str, experts: tuple[int, ...] = ()) -> None:
        self.matrix(pattern.format("gate"), *experts, hidden, width, kind=kind)
        self.matrix(pattern.format("up"), *experts, hidden, width, kind=kind)
        self.matrix(pattern.format("down"), *experts, width, hidden, kind=kind)


def is_fp8(c: Config) -> bool:
    return c.get("quantization_config", {}).get("quant_method") == "fp8"


def start(arch: str, c: Config) -> Twin:
    """What every model has: the embedding, two norms a layer, and the head."""
    vocab, hidden = c["vocab_size"], c["hidden_size"]
    t = Twin(arch)
    t.keys = {
        "vocab_size": vocab,
        "context_length": c["max_position_embeddings"],
        "embedding_length": hidden,
        "block_count": c["num_hidden_layers"],
        "feed_forward_length": c.get("intermediate_size", 0),
        "attention.head_count": c["num_attention_heads"],
        "attention.layer_norm_rms_epsilon": float(c["rms_norm_eps"]),
        "rope.freq_base": float(c.get("rope_parameters", c).get("rope_theta", 10000)),
    }
    if (scaling := c.get("rope_scaling")) and scaling.get("type") == "yarn":
        t.keys["rope.scaling.type"] = "yarn"
        t.keys["rope.scaling.factor"] = float(scaling["factor"])
        t.keys["rope.scaling.original_context_length"] = scaling["original_max_position_embeddings"]
    t.tensors.append(Tensor("token_embd.weight", (vocab, hidden), "BF16", deviation=1))
    for layer in range(c["num_hidden_layers"]):
        t.gain(f"blk.{layer}.attn_norm", hidden)
        t.gain(f"blk.{layer}.ffn_norm", hidden)
    t.gain("output_norm", hidden)
    if not c.get("tie_word_embeddings"):
        t.matrix("output", vocab, hidden)
    return t


def expert_keys(c: Config, experts: int, chosen: int, shared: int, scoring: int) -> Config:
    return {
        "expert_count": experts,
        "expert_used_count": chosen,
        "expert_shared_count": shared,
        "expert_gating_func": scoring,
        "expert_feed_forward_length": c["moe_intermediate_size"],
        "expert_weights_scale": float(c["routed_scaling_factor"]),
        "expert_weights_norm": True,
        "leading_dense_block_count": c.get("first_k_dense_replace", 0),
    }


def add_experts(t: Twin, blk: str, width: int, kind: str, shared_kind: str) -> None:
    experts, hidden = t.keys["expert_count"], t.keys["expert_feed_forward_length"]
    t.mlp(blk + "ffn_{}_exps", width, hidden, kind, (experts,))
    t.mlp(
        blk + "ffn_{}_shexp", t.keys["embedding_length"], hidden * t.keys["expert_shared_count"], shared_kind
    )


def indexer_keys(c: Config) -> Config:
    return {
        "attention.indexer.head_count": c["index_n_heads"],
        "attention.indexer.key_length": c["index_head_dim"],
        "attention.indexer.top_k": c["index_topk"],
    }


def mla_keys(c: Config) -> Config:
    return {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": c["q_lora_rank"],
        "attention.kv_lora_rank": c["kv_lora_rank"],
        "attention.key_length": c["kv_lora_rank"] + c["qk_rope_head_dim"],
        "attention.value_length": c["kv_lora_rank"],
        "attention.key_length_mla": c["qk_nope_head_dim"] + c["qk_rope_head_dim"],
        "attention.value_length_mla": c["v_head_dim"],
        "rope.dimension_count": c["qk_rope_head_dim"],
    }


def add_mla(t: Twin, blk: str, c: Config, kind: str) -> None:
    hidden, heads = c["hidden_size"], c["num_attention_heads"]
    q_rank, kv_rank = c["q_lora_rank"], c["kv_lora_rank"]
    nope, rope, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    t.matrix(blk + "attn_q_a", q_rank, hidden, kind=kind)
    t.gain(blk + "attn_q_a_norm", q_rank)
    t.matrix(blk + "attn_q_b", heads * (nope + rope), q_rank, kind=kind)
    t.matrix(blk + "attn_kv_a_mqa", kv_rank + rope, hidden, kind=kind)
    t.gain(blk + "attn_kv_a_norm", kv_rank)
    t.matrix(blk + "attn_k_b", heads, kv_rank, nope, kind=kind)
    t.matrix(blk + "attn_v_b", heads, value, kv_rank, kind=kind)
    t.matrix(blk + "attn_output", hidden, heads * value, kind=kind)


def llama(c: Config) -> Twin:
    t = start("llama", c)
    hidden, heads, kv_heads = c["hidden_size"], c["num_attention_heads"], c["num_key_value_heads"]
    dim = c.get("head_dim", hidden // heads)
    t.keys |= {
        "attention.head_count_kv": kv_heads,
        "attention.key_length": dim,
        "attention.value_length": dim,
    }
    for layer in range(c["num_hidden_layers"]):
        blk = f"blk.{layer}."
        t.matrix(blk + "attn_q", heads * dim, hidden)
        t.matrix(blk + "attn_k", kv_heads * dim, hidden)
        t.matrix(blk + "attn_v", kv_heads * dim, hidden)
        t.matrix(blk + "attn_output", hidden, heads * dim)
        t.mlp(blk + "ffn_{}", hidden, c["intermediate_size"], "BF16")
    return t


def glm5(c: Config) -> Twin:
    t = start("glm-dsa" if c["model_type"] == "glm_moe_dsa" else "deepseek32", c)
    hidden, experts, kind = c["hidden_size"], c["n_routed_experts"], "Q8_0" if is_fp8(c) else "BF16"
    offset, period = c.get("index_skip_topk_offset", 2), c.get("index_topk_freq", 1)
    has_indexer = [max(layer - offset + 1, 0) % period == 0 for layer in range(c["num_hidden_layers"])]
    t.keys |= mla_keys(c) | indexer_keys(c)
    t.keys |= expert_keys(c, experts, c["num_experts_per_tok"], c["n_shared_experts"], SIGMOID)
    t.keys |= {"expert_group_count": c["n_group"], "expert_group_used_count": c["topk_group"]}
    t.keys["attention.indexer.types"] = has_indexer
    for layer in range(c["num_hidden_layers"]):
        blk = f"blk.{layer}."
        add_mla(t, blk, c, kind)
        if has_indexer[layer]:
            heads, dim = c["index_n_heads"], c["index_head_dim"]
            t.matrix(blk + "indexer.attn_q_b", heads * dim, c["q_lora_rank"], kind=kind)
            t.matrix(blk + "indexer.attn_k", dim, hidden, kind=kind)
            t.matrix(blk + "indexer.proj", heads, hidden, kind="F32")
            t.gain(blk + "indexer.k_norm", dim)
            t.floats(blk + "indexer.k_norm.bias", dim)
        if layer < c["first_k_dense_replace"]:
            t.mlp(blk + "ffn_{}", hidden, c["intermediate_size"], kind)
        else:
            t.matrix(blk + "ffn_gate_inp", experts, hidden, kind="F32")
            t.floats(blk + "exp_probs_b.bias", experts)
            add_experts(t, blk, hidden, kind, kind)
    return t


def add_kda(t: Twin, blk: str, c: Config) -> None:
    hidden, kda = c["hidden_size"], c["linear_attn_config"]
    heads, dim = kda["num_heads"], kda["head_dim"]
    for part in "qkv":
        t.matrix(f"{blk}attn_{part}", heads * dim, hidden)
        t.matrix(f"{blk}ssm_conv1d_{part}", 1, heads * dim, 1, kda["short_conv_kernel_size"], kind="F32")
    t.matrix(blk + "ssm_f_a", dim, hidden)
    t.matrix(blk + "ssm_f_b", heads * dim, dim)
    t.matrix(blk + "ssm_beta", heads, hidden)
    t.floats(blk + "ssm_a", heads, mean=-1)
    t.floats(blk + "ssm_dt.bias", heads * dim)
    t.matrix(blk + "ssm_g", heads * dim, hidden)
    t.gain(blk + "ssm_norm", dim)
    t.matrix(blk + "attn_output", hidden, heads * dim)


def kimi_k3(config: Config) -> Twin:
    c = config["text_config"]
    t = start("kimi-k3", c)
    hidden, latent, experts = c["hidden_size"], c["routed_expert_hidden_size"], c["num_experts"]
    kda = c["linear_attn_config"]
    is_mla = [layer + 1 in kda["full_attn_layers"] for layer in range(c["num_hidden_layers"])]
    t.keys |= mla_keys(c) | expert_keys(
        c, experts, c["num_experts_per_token"], c["num_shared_experts"], SIGMOID
    )
    t.keys |= {
        "attention.head_count_kv": [int(mla) for mla in is_mla],
        "ssm.conv_kernel": kda["short_conv_kernel_size"],
        "kda.head_dim": kda["head_dim"],
        "kda.gate_lower_bound": float(kda["gate_lower_bound"]),
        "expert_latent_length": latent,
        "attn_res.block_size": c["attn_res_block_size"],
        "activation.situ_beta": float(c["activation_situ_beta"]),
        "activation.situ_linear_beta": float(c["activation_situ_linear_beta"]),
    }
    t.matrix("output_res_score", hidden, kind="F32")
    for layer, mla in enumerate(is_mla):
        blk = f"blk.{layer}."
        t.matrix(blk + "attn_res_score", hidden, kind="F32")
        t.matrix(blk + "ffn_res_score", hidden, kind="F32")
        if mla:
            add_mla(t, blk, c, "BF16")
            t.matrix(blk + "attn_gate", c["num_attention_heads"] * c["v_head_dim"], hidden)
        else:
            add_kda(t, blk, c)
        if layer < c["first_k_dense_replace"]:
            t.mlp(blk + "ffn_{}", hidden, c["intermediate_size"], "BF16")
            continue
        t.matrix(blk + "ffn_gate_inp", experts, hidden, kind="F32")
        t.floats(blk + "exp_probs_b.bias", experts)
        t.matrix(blk + "ffn_routed_down", latent, hidden)
        t.gain(blk + "ffn_routed_norm", latent)
        t.matrix(blk + "ffn_routed_up", hidden, latent)
        add_experts(t, blk, latent, "MXFP4", "BF16")
    return t


def add_hyper_connection(t: Twin, name: str, c: Config, mixes: int, scales: int) -> None:
    t.matrix(name + "_fn", mixes, c["hc_mult"] * c["hidden_size"], kind="F32")
    t.floats(name + "_base.weight", mixes)
    t.floats(name + "_scale.weight", scales, mean=0.5)


def add_compressor(t: Twin, name: str, hidden: int, dim: int, ratio: int) -> None:
    width = 2 * dim if ratio == 4 else dim  # windows of four overlap
    t.matrix(name + "_kv", width, hidden)
    t.matrix(name + "_gate", width, hidden)
    t.floats(name + "_ape.weight", ratio, width)
    t.gain(name + "_norm", dim)


def add_v4_attention(t: Twin, blk: str, c: Config, ratio: int) -> None:
    hidden, heads, dim, q_rank = c["hidden_size"], c["num_attention_heads"], c["head_dim"], c["q_lora_rank"]
    out_cols = c["o_groups"] * c["o_lora_rank"]
    t.matrix(blk + "attn_q_a", q_rank, hidden, kind="Q8_0")
    t.gain(blk + "attn_q_a_norm", q_rank)
    t.matrix(blk + "attn_q_b", heads * dim, q_rank, kind="Q8_0")
    t.matrix(blk + "attn_kv", dim, hidden, kind="Q8_0")
    t.gain(blk + "attn_kv_a_norm", dim)
    t.floats(blk + "attn_sinks.weight", heads)
    t.matrix(blk + "attn_output_a", out_cols, heads * dim // c["o_groups"], kind="Q8_0")
    t.matrix(blk + "attn_output_b", hidden, out_cols, kind="Q8_0")
    if ratio:
        add_compressor(t, blk + "attn_compressor", hidden, dim, ratio)
    if ratio == 4:
        add_compressor(t, blk + "indexer_compressor", hidden, c["index_head_dim"], ratio)
        t.matrix(blk + "indexer.attn_q_b", c["index_n_heads"] * c["index_head_dim"], q_rank, kind="Q8_0")
        t.matrix(blk + "indexer.proj", c["index_n_heads"], hidden)


def deepseek_v4(c: Config) -> Twin:
    t = start("deepseek4", c)
    hidden, streams = c["hidden_size"], c["hc_mult"]
    experts, chosen = c["n_routed_experts"], c["num_experts_per_tok"]
    ratios = c["compress_ratios"][: c["num_hidden_layers"]]
    t.keys |= indexer_keys(c) | expert_keys(c, experts, chosen, c["n_shared_experts"], SQRT_SOFTPLUS)
    t.keys |= {
        "attention.head_count_kv": 1,
        "attention.key_length": c["head_dim"],
        "attention.value_length": c["head_dim"],
        "attention.q_lora_rank": c["q_lora_rank"],
        "attention.sliding_window": c["sliding_window"],
        "attention.output_group_count": c["o_groups"],
        "attention.output_lora_rank": c["o_lora_rank"],
        "attention.compress_ratios": ratios,
        "attention.compress_rope_freq_base": float(c["compress_rope_theta"]),
        "rope.dimension_count": c["qk_rope_head_dim"],
        "hyper_connection.count": streams,
        "hyper_connection.sinkhorn_iterations": c["hc_sinkhorn_iters"],
        "hyper_connection.epsilon": float(c["hc_eps"]),
        "hash_layer_count": c["num_hash_layers"],
        "swiglu_clamp_exp": float(c["swiglu_limit"]),
    }
    add_hyper_connection(t, "output_hc", c, streams, 1)
    for layer, ratio in enumerate(ratios):
        blk = f"blk.{layer}."
        add_hyper_connection(t, blk + "hc_attn", c, (2 + streams) * streams, 3)
        add_hyper_connection(t, blk + "hc_ffn", c, (2 + streams) * streams, 3)
        add_v4_attention(t, blk, c, ratio)
        t.matrix(blk + "ffn_gate_inp", experts, hidden)
        if layer < c["num_hash_layers"]:
            table = Tensor(
                blk + "ffn_gate_tid2eid.weight", (c["vocab_size"], chosen), "I32", ids_below=experts
            )
            t.tensors.append(table)
        else:
            t.floats(blk + "exp_probs_b.bias", experts)
        add_experts(t, blk, hidden, "MXFP4" if c.get("expert_dtype") == "fp4" else "Q8_0", "Q8_0")
    return t


FAMILIES: dict[str, Callable[[Config], Twin]] = {
    "llama": llama,
    "glm_moe_dsa": glm5,
    "deepseek_v32": glm5,
    "kimi_k3": kimi_k3,
    "deepseek_v4": deepseek_v4,
}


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
