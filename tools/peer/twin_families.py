"""The GGUF twin of each family, from its config."""

from collections.abc import Callable

from twin_parts import (
    SIGMOID,
    SQRT_SOFTPLUS,
    Config,
    Tensor,
    Twin,
    add_experts,
    add_glm_mlp,
    add_hyper_connection,
    add_hyper_connections,
    add_indexer,
    add_kda,
    add_mla,
    add_ngram_tables,
    expert_keys,
    indexer_keys,
    kda_keys,
    kind_of_large,
    mla_keys,
    start,
    text_part,
)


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
    experts, kind = c["n_routed_experts"], kind_of_large(c)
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
            add_indexer(t, blk, kind)
        add_glm_mlp(t, layer, kind)
    return t


def glm5_next(config: Config) -> Twin:
    c, kind = text_part(config), kind_of_large(config)
    t, kda, hidden, streams = start("glm5-next", c), c["linear_attn_config"], c["hidden_size"], c["hc_mult"]
    is_mla = [layer in kda["full_attn_layers"] for layer in range(c["num_hidden_layers"])]
    t.keys |= mla_keys(c) | indexer_keys(c) | kda_keys(c, is_mla)
    t.keys |= expert_keys(c, c["n_routed_experts"], c["num_experts_per_tok"], c["n_shared_experts"], SIGMOID)
    t.keys |= {
        "attention.indexer.kpool": c["index_kpool"],
        "attention.indexer.kpool_select_tail": True,
        "attention.layer_norm_epsilon": 1e-6,
        "swiglu_clamp_exp": float(c["swiglu_limit"]),
    }
    for layer, mla in enumerate(is_mla):
        blk = f"blk.{layer}."
        add_hyper_connections(t, blk, c, (2 + streams) * streams, 3)
        if mla:
            add_mla(t, blk, c, kind)
            add_indexer(t, blk, "BF16")
            t.matrix(blk + "indexer_compressor_gate", c["index_head_dim"], hidden)
            t.floats(blk + "indexer_compressor_ape.weight", c["index_kpool"], c["index_head_dim"])
        else:
            add_kda(t, blk, c)
            t.matrix(blk + "ssm_g_a", kda["head_dim"], hidden)
            t.matrix(blk + "ssm_g_b", kda["num_heads"] * kda["head_dim"], kda["head_dim"])
        add_glm_mlp(t, layer, kind)
    return t


def hy_v4(c: Config) -> Twin:
    t, kind, heads, streams = start("hy_v4", c), kind_of_large(c), c["num_attention_heads"], c["hc_mult"]
    has_indexer = [word == "full" for word in c["indexer_types"][: c["num_hidden_layers"]]]
    t.keys |= mla_keys(c) | indexer_keys(c)
    t.keys |= expert_keys(c, c["n_routed_experts"], c["num_experts_per_tok"], c["n_shared_experts"], SIGMOID)
    t.keys |= {
        "leading_dense_block_count": c.get("first_k_dense_replace", 1),
        "attention.indexer.types": has_indexer,
        "hyper_connection.magnitude": float(c["hc_magnitude"]),
        "swiglu_clamp_exp": float(c["swiglu_limit"]),
    }
    add_hyper_connection(t, "output_hc", c, streams, 1)
    for layer, indexes in enumerate(has_indexer):
        blk = f"blk.{layer}."
        add_hyper_connections(t, blk, c, 2 * streams, 2)
        add_mla(t, blk, c, kind)
        t.matrix(blk + "attn_gate", heads * c["v_head_dim"], c["hidden_size"])
        t.floats(blk + "attn_sinks.weight", heads)
        if indexes:
            add_indexer(t, blk, kind)
        add_glm_mlp(t, layer, kind)
    return t


def kimi_k3(config: Config) -> Twin:
    c = text_part(config)
    dsa = c.get("dsa_config")
    t = start("kimi-k31" if dsa else "kimi-k3", c)
    hidden, latent, experts = c["hidden_size"], c["routed_expert_hidden_size"], c["num_experts"]
    kda = c["linear_attn_config"]
    is_mla = [layer + 1 in kda["full_attn_layers"] for layer in range(c["num_hidden_layers"])]
    t.keys |= mla_keys(c) | expert_keys(
        c, experts, c["num_experts_per_token"], c["num_shared_experts"], SIGMOID
    )
    if dsa:
        t.keys |= indexer_keys(dsa | {"index_n_heads": dsa["index_num_heads"]})
        t.keys |= {"attention.indexer.types": is_mla, "attention.layer_norm_epsilon": 1e-5}
    t.keys |= kda_keys(c, is_mla) | {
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
            if dsa:
                add_indexer(t, blk, "BF16")
        else:
            add_kda(t, blk, c)
            t.matrix(blk + "ssm_g", kda["num_heads"] * kda["head_dim"], hidden)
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


def add_compressor(t: Twin, name: str, hidden: int, dim: int, ratio: int) -> None:
    width = 2 * dim if ratio == 4 else dim  # windows of four overlap
    t.matrix(name + "_kv", width, hidden)
    t.matrix(name + "_gate", width, hidden)
    t.floats(name + "_ape.weight", ratio, width)
    t.gain(name + "_norm", dim)


def add_v4_attention(t: Twin, blk: str, c: Config) -> None:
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


def add_v4_queries(t: Twin, blk: str, c: Config) -> None:
    """Those of the indexer."""
    heads = c["index_n_heads"]
    t.matrix(blk + "indexer.attn_q_b", heads * c["index_head_dim"], c["q_lora_rank"], kind="Q8_0")
    t.matrix(blk + "indexer.proj", heads, c["hidden_size"])


def start_v4(arch: str, c: Config, expert_dtype: str | None) -> Twin:
    """All but the compressors and indexers."""
    t, hidden, streams = start(arch, c), c["hidden_size"], c["hc_mult"]
    experts, chosen = c["n_routed_experts"], c["num_experts_per_tok"]
    t.keys |= indexer_keys(c) | expert_keys(c, experts, chosen, c["n_shared_experts"], SQRT_SOFTPLUS)
    t.keys |= {
        "attention.head_count_kv": 1,
        "attention.key_length": c["head_dim"],
        "attention.value_length": c["head_dim"],
        "attention.q_lora_rank": c["q_lora_rank"],
        "attention.sliding_window": c["sliding_window"],
        "attention.output_group_count": c["o_groups"],
        "attention.output_lora_rank": c["o_lora_rank"],
        "attention.compress_ratios": c["compress_ratios"][: c["num_hidden_layers"]],
        "attention.compress_rope_freq_base": float(c["compress_rope_theta"]),
        "rope.dimension_count": c["qk_rope_head_dim"],
        "hash_layer_count": c.get("num_hash_layers", 0),
        "swiglu_clamp_exp": float(c["swiglu_limit"]),
    }
    for layer in range(c["num_hidden_layers"]):
        blk = f"blk.{layer}."
        add_hyper_connections(t, blk, c, (2 + streams) * streams, 3)
        add_v4_attention(t, blk, c)
        t.matrix(blk + "ffn_gate_inp", experts, hidden)
        if layer < t.keys["hash_layer_count"]:
            table = Tensor(
                blk + "ffn_gate_tid2eid.weight", (c["vocab_size"], chosen), "I32", ids_below=experts
            )
            t.tensors.append(table)
        else:
            t.floats(blk + "exp_probs_b.bias", experts)
        add_experts(t, blk, hidden, "MXFP4" if expert_dtype == "fp4" else "Q8_0", "Q8_0")
    return t


def deepseek_v4(c: Config) -> Twin:
    t, hidden = start_v4("deepseek4", c, c.get("expert_dtype")), c["hidden_size"]
    add_hyper_connection(t, "output_hc", c, c["hc_mult"], 1)
    for layer, ratio in enumerate(t.keys["attention.compress_ratios"]):
        blk = f"blk.{layer}."
        if ratio:
            add_compressor(t, blk + "attn_compressor", hidden, c["head_dim"], ratio)
        if ratio == 4:
            add_compressor(t, blk + "indexer_compressor", hidden, c["index_head_dim"], ratio)
            add_v4_queries(t, blk, c)
    return t


def deepseek_v41(config: Config) -> Twin:
    c = text_part(config)
    t = start_v4("deepseek41", c, config["quantization_config"].get("expert_dtype"))
    hidden, dim, layers = c["hidden_size"], c["head_dim"], c["num_hidden_layers"]
    compressing, selecting, engrams = (
        [layer for layer in c[f"{kind}_layer_ids"] if layer < layers]
        for kind in ("kv_source", "index_source", "engram")
    )
    t.keys |= {"attention.kv_source_layers": compressing, "attention.indexer.source_layers": selecting}
    if 0 <= c["candidate_source_layer_id"] < layers:
        t.keys["attention.indexer.candidate_source_layer"] = c["candidate_source_layer_id"]
        t.keys["attention.indexer.candidate_top_k_blocks"] = c["candidate_topk_blocks"]
        t.keys["attention.indexer.candidate_block_size"] = c["candidate_block_size"]
    for layer in compressing:
        blk = f"blk.{layer}."
        for name in ("kv", "gate")[: c["compress_ratios"][layer]]:
            t.matrix(f"{blk}attn_compressor_{name}", dim, hidden)
        t.gain(blk + "attn_compressor_norm", dim)
        t.matrix(blk + "indexer.attn_k", c["index_head_dim"], dim)
        t.gain(blk + "indexer.k_norm", c["index_head_dim"])
    for layer in selecting:
        add_v4_queries(t, f"blk.{layer}.", c)
    size, heads, cols = c["engram_max_ngram_size"], c["engram_n_heads"], c["engram_head_dim"]
    add_ngram_tables(t, engrams, size, heads, cols, "Q8_0")
    t.keys["engram.pad_token_id"] = c["engram_pad_token_id"]
    t.keys["engram.token_map"] = list(range(c["vocab_size"]))
    for layer in engrams:
        t.matrix(
            f"blk.{layer}.engram_kv", (c["hc_mult"] + 1) * hidden, (size - 1) * heads * cols, kind="Q8_0"
        )
        t.floats(f"blk.{layer}.engram_gate.weight", c["hc_mult"], hidden, mean=1)
    return t


def add_delta_net(t: Twin, blk: str, c: Config, is_merged: bool) -> None:
    """Merged, two matrices that have the same input are one."""
    hidden, heads, dim = c["hidden_size"], c["linear_num_value_heads"], c["linear_value_head_dim"]
    mixed = (2 * c["linear_num_key_heads"] + heads) * dim
    if is_merged:
        inputs = {"attn_qkv_gate": mixed + heads * dim, "ssm_beta_alpha": 2 * heads}
    else:
        inputs = {"attn_qkv": mixed, "attn_gate": heads * dim, "ssm_beta": heads, "ssm_alpha": heads}
    for name, rows in inputs.items():
        t.matrix(blk + name, rows, hidden)
    t.matrix(blk + "ssm_conv1d", mixed, c["linear_conv_kernel_dim"], kind="F32")
    t.floats(blk + "ssm_a", heads, mean=-1)
    t.floats(blk + "ssm_dt.bias", heads)
    t.gain(blk + "ssm_norm", dim)
    t.matrix(blk + "ssm_out", hidden, heads * dim)


def add_qwen_layers(t: Twin, config: Config, is_merged: bool) -> None:
    c = text_part(config)
    hidden, heads, dim, rope = c["hidden_size"], c["num_attention_heads"], c["head_dim"], c["rope_parameters"]
    is_linear = [(layer + 1) % c["full_attention_interval"] > 0 for layer in range(c["num_hidden_layers"])]
    t.keys |= {
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": dim,
        "attention.value_length": dim,
        "attention.recurrent_layers": is_linear,
        "rope.dimension_count": int(dim * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "expert_count": c["num_experts"],
        "expert_used_count": c["num_experts_per_tok"],
        "expert_feed_forward_length": c["moe_intermediate_size"],
        "expert_shared_feed_forward_length": c["shared_expert_intermediate_size"],
        "ssm.conv_kernel": c["linear_conv_kernel_dim"],
        "ssm.state_size": c["linear_key_head_dim"],
        "ssm.group_count": c["linear_num_key_heads"],
        "ssm.time_step_rank": c["linear_num_value_heads"],
        "ssm.inner_size": c["linear_num_value_heads"] * c["linear_value_head_dim"],
    }
    for layer, linear in enumerate(is_linear):
        blk = f"blk.{layer}."
        if linear:
            add_delta_net(t, blk, c, is_merged)
        else:
            t.matrix(blk + "attn_q", 2 * heads * dim, hidden)
            t.matrix(blk + "attn_output", hidden, heads * dim)
            for part in "kv":
                t.matrix(f"{blk}attn_{part}", c["num_key_value_heads"] * dim, hidden)
            for part in "qk":
                t.gain(f"{blk}attn_{part}_norm", dim)
        t.matrix(blk + "ffn_gate_inp", c["num_experts"], hidden, kind="F32")
        t.matrix(blk + "ffn_gate_inp_shexp", 1, hidden, kind="F32")
        t.mlp(
            blk + "ffn_{}_exps",
            hidden,
            c["moe_intermediate_size"],
            kind_of_large(config),
            (c["num_experts"],),
        )
        t.mlp(blk + "ffn_{}_shexp", hidden, c["shared_expert_intermediate_size"], "BF16")


def qwen3_5_moe(config: Config) -> Twin:
    t = start("qwen35moe", text_part(config), ("attn_norm", "post_attention_norm"))
    add_qwen_layers(t, config, is_merged=False)
    return t


def qwen4_exp(config: Config) -> Twin:
    c = text_part(config)
    t, hidden, streams, rank = start("qwen4exp", c, ()), c["hidden_size"], c["hc_count"], c["hc_lowrank"]
    add_qwen_layers(t, config, is_merged=True)
    ratios = [0 if linear else c["indexer_compress_ratio"] for linear in t.keys["attention.recurrent_layers"]]
    t.keys |= {
        "hyper_connection.count": streams,
        "hyper_connection.low_rank": rank,
        "attention.indexer.head_count": c["indexer_n_heads"],
        "attention.indexer.key_length": c["indexer_head_dim"],
        "attention.indexer.top_k": c["indexer_budget"],
        "attention.compress_ratios": ratios,
        "ple.conv_kernel": c["ple_conv_kernel_size"],
        "ple.eos_token_id": c["eos_token_id"],
    }
    gates = [
        (f"blk.{layer}.hc_{part}", "down_inject") for layer in range(len(ratios)) for part in ("attn", "ffn")
    ]
    for name, down in [*gates, ("output_hc", "down")]:
        t.gain(name + "_norm", streams * hidden)
        t.matrix(f"{name}_{down}", rank if down == "down" else rank + streams, streams * hidden)
        t.matrix(name + "_up", streams * hidden, rank)
    for layer in filter(ratios.__getitem__, range(len(ratios))):
        for part, heads in (("q", c["indexer_n_heads"]), ("k", 1)):
            t.matrix(f"blk.{layer}.indexer.{part}_proj", heads * c["indexer_head_dim"], hidden)
            t.gain(f"blk.{layer}.indexer.{part}_norm", c["indexer_head_dim"])
    layer, size, heads, cols = (
        c["ple_layer_ids"][0] - 1,
        c["ngram_size"],
        c["heads_per_ngram"],
        c["ple_embed_dim"],
    )
    add_ngram_tables(t, [layer], size, heads, cols // ((size - 1) * heads), kind_of_large(config))
    t.matrix(f"blk.{layer}.ple_key", streams * hidden, cols)
    t.matrix(f"blk.{layer}.ple_value", hidden, cols)
    t.matrix(f"blk.{layer}.ple_conv1d", streams * hidden, c["ple_conv_kernel_size"], kind="F32")
    for part in ("key", "query", "conv"):
        t.gain(f"blk.{layer}.ple_norm_{part}", streams * hidden)
    return t


FAMILIES: dict[str, Callable[[Config], Twin]] = {
    "llama": llama,
    "glm_moe_dsa": glm5,
    "deepseek_v32": glm5,
    "glm5_next": glm5_next,
    "hy_v4": hy_v4,
    "kimi_k3": kimi_k3,
    "kimi_k31": kimi_k3,
    "deepseek_v4": deepseek_v4,
    "deepseek_v41": deepseek_v41,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen4_exp": qwen4_exp,
}
