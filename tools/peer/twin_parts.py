"""A GGUF twin's keys and tensors, and the parts that several families have, by llama.cpp's names."""

import math
from dataclasses import dataclass, field
from itertools import accumulate, count, islice
from typing import Any

import gguf

Config = dict[str, Any]
SIGMOID, SQRT_SOFTPLUS = 2, 4  # values of expert_gating_func
NGRAM_HEAD_ROWS = 100_000  # each head has the next prime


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


def text_part(config: Config) -> Config:
    return config.get("text_config", config)


def kind_of_large(config: Config) -> str:
    """The type of the matrices that an FP8 release has in FP8."""
    return "Q8_0" if config.get("quantization_config") else "BF16"


def start(arch: str, c: Config, norms: tuple[str, ...] = ("attn_norm", "ffn_norm")) -> Twin:
    """The embedding, the head, and these norms in each layer. Without those there is no last norm either."""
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
    if (scaling := c.get("rope_scaling")) and scaling.get("type", scaling.get("rope_type")) == "yarn":
        t.keys["rope.scaling.type"] = "yarn"
        t.keys["rope.scaling.factor"] = float(scaling["factor"])
        t.keys["rope.scaling.original_context_length"] = scaling["original_max_position_embeddings"]
    t.tensors.append(Tensor("token_embd.weight", (vocab, hidden), "BF16", deviation=1))
    for layer in range(c["num_hidden_layers"]):
        for norm in norms:
            t.gain(f"blk.{layer}.{norm}", hidden)
    if norms:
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


def kda_keys(c: Config, is_mla: list[bool]) -> Config:
    kda = c["linear_attn_config"]
    return {
        "attention.head_count_kv": [int(mla) for mla in is_mla],
        "ssm.conv_kernel": kda["short_conv_kernel_size"],
        "kda.head_dim": kda["head_dim"],
        "kda.gate_lower_bound": float(kda["gate_lower_bound"]),
    }


def add_kda(t: Twin, blk: str, c: Config) -> None:
    """All but the output gate, in which the families differ."""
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
    t.gain(blk + "ssm_norm", dim)
    t.matrix(blk + "attn_output", hidden, heads * dim)


def add_hyper_connection(t: Twin, name: str, c: Config, mixes: int, scales: int) -> None:
    t.matrix(name + "_fn", mixes, c["hc_mult"] * c["hidden_size"], kind="F32")
    t.floats(name + "_base.weight", mixes)
    t.floats(name + "_scale.weight", scales, mean=0.5)


def add_hyper_connections(t: Twin, blk: str, c: Config, mixes: int, scales: int) -> None:
    t.keys |= {"hyper_connection.count": c["hc_mult"], "hyper_connection.epsilon": float(c["hc_eps"])}
    if "hc_sinkhorn_iters" in c:
        t.keys["hyper_connection.sinkhorn_iterations"] = c["hc_sinkhorn_iters"]
    for name in ("hc_attn", "hc_ffn"):
        add_hyper_connection(t, blk + name, c, mixes, scales)


def add_indexer(t: Twin, blk: str, kind: str) -> None:
    hidden, q_rank = t.keys["embedding_length"], t.keys["attention.q_lora_rank"]
    heads, dim = t.keys["attention.indexer.head_count"], t.keys["attention.indexer.key_length"]
    t.matrix(blk + "indexer.attn_q_b", heads * dim, q_rank, kind=kind)
    t.matrix(blk + "indexer.attn_k", dim, hidden, kind=kind)
    t.matrix(blk + "indexer.proj", heads, hidden, kind="F32")
    t.gain(blk + "indexer.k_norm", dim)
    t.floats(blk + "indexer.k_norm.bias", dim)


def add_glm_mlp(t: Twin, layer: int, kind: str) -> None:
    blk, hidden, experts = f"blk.{layer}.", t.keys["embedding_length"], t.keys["expert_count"]
    if layer < t.keys["leading_dense_block_count"]:
        t.mlp(blk + "ffn_{}", hidden, t.keys["feed_forward_length"], kind)
        return
    t.matrix(blk + "ffn_gate_inp", experts, hidden, kind="F32")
    t.floats(blk + "exp_probs_b.bias", experts)
    add_experts(t, blk, hidden, kind, kind)


def add_ngram_tables(
    t: Twin, layers: list[int], size: int, heads_per_ngram: int, cols: int, kind: str
) -> None:
    primes = (n for n in count(NGRAM_HEAD_ROWS) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    rows = list(islice(primes, len(layers) * (size - 1) * heads_per_ngram))
    t.keys |= {
        "ple.layers": layers,
        "ple.ngram_size": size,
        "ple.heads_per_ngram": heads_per_ngram,
        "embedding_length_per_layer_input": cols,
        "ple.layer_multipliers": [1_000_003 + 2 * i for i in range(len(layers) * size)],
        "ple.head_offsets": list(accumulate(rows[:-1], initial=0)),
        "ple.head_vocab_sizes": rows,
    }
    t.matrix("per_layer_token_embd", sum(rows), cols, kind=kind)
