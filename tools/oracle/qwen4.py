"""The forward pass of Qwen3.8-Flash-Next and Qwen3.5 MoE in numpy float64, as plain as it can be written.

The residual is [tokens, M, D], or [tokens, D] in Qwen3.5.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from blocks import Blocks, convolve, delta_rule, gated_value, pools, swiglu, table_rows
from checkpoint import Array
from network import Indices, frequencies, mix_experts, rms, rope, sigmoid, silu, softmax


class Qwen4(Blocks):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, {"norm_topk_prob": True}, {"norm_topk_prob": [True]})
        turning = self.config["rope_parameters"]
        self.f = frequencies(
            int(self.config["head_dim"] * turning["partial_rotary_factor"]), turning["rope_theta"]
        )
        self.has_streams = self.model_type == "qwen4_exp"

    def shifted_norm(self, x: Array, module: str) -> Array:
        """The gain is stored less 1. It is for x's last axis, or for its last two."""
        gain = 1 + self.weights.weight(module)
        return gain.reshape(-1, x.shape[-1]) * rms(x, self.config["rms_norm_eps"])

    def turn(self, x: Array, step: int = 1) -> Array:
        return rope(x, step * self.f, first=True, interleaved=False)

    def delta_net(self, x: Array, at: str) -> Array:
        config = self.config
        key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        qkv = convolve(self.linear(x, at + "in_proj_qkv"), self.weights.weight(at + "conv1d"))
        q, k, v = np.split(qkv.reshape(len(x), 2 * key_heads + heads, -1), [key_heads, 2 * key_heads], axis=1)
        q, k = (y.repeat(heads // key_heads, axis=1) for y in (q, k))
        z = self.linear(x, at + "in_proj_a") + self.weights.tensor(at + "dt_bias")
        g = -np.exp(self.weights.tensor(at + "A_log")) * np.logaddexp(0, z)
        o = delta_rule(q, k, v, g[..., None], sigmoid(self.linear(x, at + "in_proj_b")))
        gate = (sigmoid if self.has_streams else silu)(self.linear(x, at + "in_proj_z"))
        return self.linear(self.norm(o, at + "norm").reshape(len(x), -1) * gate, at + "out_proj")

    def index(self, x: Array, at: str) -> list[Indices]:
        config = self.config
        if not self.has_streams:
            return [np.arange(t + 1) for t in range(len(x))]
        pool = config["indexer_compress_ratio"]
        qk = self.linear(x, at + "index_qk_proj").reshape(len(x), -1, config["indexer_head_dim"])
        q = self.turn(self.shifted_norm(qk[:, :-1], at + "q_layernorm"))
        keys = self.turn(self.shifted_norm(pools(qk[:, -1], pool).mean(1), at + "k_layernorm"), pool)
        return self.positions(q, np.ones(q.shape[:2]), keys, config["indexer_budget"], pool)

    def attention(self, x: Array, at: str) -> Array:
        d = self.config["head_dim"]
        q, gate = np.split(self.linear(x, at + "q_proj").reshape(len(x), -1, 2 * d), 2, axis=-1)
        k, v = (self.linear(x, at + name).reshape(len(x), -1, d) for name in ("k_proj", "v_proj"))
        q, k = self.turn(self.shifted_norm(q, at + "q_norm")), self.turn(self.shifted_norm(k, at + "k_norm"))
        k, v = (y.repeat(q.shape[1] // y.shape[1], axis=1) for y in (k, v))
        o = np.empty_like(q)
        for t, s in enumerate(self.index(x, at + "indexer.")):
            o[t] = np.einsum("hs,shd->hd", softmax(np.einsum("hd,shd->hs", q[t], k[s]) / np.sqrt(d)), v[s])
        return self.linear((o * sigmoid(gate)).reshape(len(x), -1), at + "o_proj")

    def moe(self, x: Array, at: str) -> Array:
        logits = self.linear(x, at + "gate")
        chosen = self.select.experts(logits, self.config["num_experts_per_tok"])
        weights = softmax(np.take_along_axis(logits, chosen, -1))
        y = mix_experts(
            x, chosen, weights, lambda rows, e: swiglu(rows, self.weights.expert(at + "experts.", e))
        )
        return y + sigmoid(self.linear(x, at + "shared_expert_gate")) * swiglu(
            x, self.matrices(at + "shared_expert.")
        )

    def ngram_rows(self, tokens: list[int], at: str, index: int) -> Array:
        config, end = self.config, self.config["eos_token_id"]
        history = [[tokens[0]] + [end] * (config["ngram_size"] - 1)]
        for token in tokens[1:]:
            before = history[-1][:-1]
            history.append([token, *([end] * len(before) if before[0] == end else before)])
        multipliers = self.weights.stored[at + "layer_multipliers"].tolist()
        rows = table_rows(
            history, multipliers, config["ngram_vocab_size_base"], config["heads_per_ngram"], index
        )
        at += "ngram_embedding."
        table = np.vstack(
            [self.weights.tensor(f"{at}shard_{i}.weight") for i in range(config["split_ngram_parts"])]
        )
        scale = self.weights.tensor(at + "weight_scale") if at + "weight_scale" in self.weights.stored else 1
        return table[rows].reshape(len(tokens), -1) * scale

    def ngrams(self, h: Array, e: Array, at: str) -> Array:
        keys = self.shifted_norm(self.linear(e, at + "key_proj").reshape(h.shape), at + "norm_key")
        v = gated_value(self.shifted_norm(h, at + "norm_query"), keys, self.linear(e, at + "value_proj"))
        u = self.shifted_norm(v, at + "norm_conv").reshape(len(h), -1)
        return v + convolve(u, self.weights.weight(at + "conv1d"), self.config["ngram_size"]).reshape(h.shape)

    def read(self, h: Array, connection: str, norm: str) -> Array:
        if not self.has_streams:
            return self.shifted_norm(h, norm)
        n = self.shifted_norm(h, connection + "hc_norm")
        low = silu(self.linear(n.reshape(len(h), -1), connection + "input_mix_weight_down") / h.shape[1])
        return (sigmoid(self.linear(low, connection + "input_mix_weight_up")).reshape(h.shape) * n).mean(1)

    def sublayer(self, h: Array, connection: str, norm: str, compute: Callable[[Array], Array]) -> Array:
        y = compute(self.read(h, connection, norm))
        if not self.has_streams:
            return h + y
        n = self.shifted_norm(h, connection + "hc_norm").reshape(len(h), -1)
        return (
            h
            + 2
            * sigmoid(self.linear(n, connection + "block_inject_weight") / h.shape[1])[..., None]
            * y[:, None]
        )

    def layer(self, h: Array, at: str, kind: str) -> Array:
        mix, name = (
            (self.delta_net, "linear_attn.") if kind == "linear_attention" else (self.attention, "self_attn.")
        )
        h = self.sublayer(
            h, at + "attn_hyper_connection.", at + "input_layernorm", lambda x: mix(x, at + name)
        )
        return self.sublayer(
            h,
            at + "mlp_hyper_connection.",
            at + "post_attention_layernorm",
            lambda x: self.moe(x, at + "mlp."),
        )

    def residual(self, tokens: list[int]) -> Array:
        h = self.weights.weight("model.embed_tokens", tokens)
        if self.has_streams:
            h = h[:, None].repeat(self.config["hc_count"], axis=1)
        tables = self.config.get("ple_layer_ids", [])
        for layer, kind in enumerate(self.config["layer_types"]):
            at = f"model.layers.{layer}."
            if layer + 1 in tables:
                e = self.ngram_rows(tokens, at + "ple.ple_embedding.", tables.index(layer + 1))
                h = h + self.ngrams(h, e, at + "ple.")
            h = self.layer(h, at, kind)
        return h

    def output(self, h: Array, at: str) -> Array:
        return self.read(h, at + "hyper_connection_mixer.", at + "norm")

    def logits(self, tokens: list[int]) -> Array:
        return self.linear(self.output(self.residual(tokens), "model."), "lm_head")

    def draft_layer(self, h: Array, tokens: list[int]) -> Array:
        token = self.shifted_norm(
            self.weights.weight("model.embed_tokens", tokens), "mtp.pre_fc_norm_embedding"
        )
        hidden = self.shifted_norm(h.reshape(len(h), -1), "mtp.pre_fc_norm_hidden").reshape(h.shape)
        if self.has_streams:
            y = self.linear(hidden, "mtp.fc_hidden") + self.linear(token, "mtp.fc_embedding")[:, None]
        else:
            y = self.linear(np.hstack([token, hidden]), "mtp.fc")
        return self.layer(y, "mtp.layers.0.", "full_attention")

    def drafts(self, tokens: list[int], fed: int, depth: int) -> Array:
        """[depth, vocabulary]: the head's logits after `fed` tokens, given the true ones as drafts."""
        h = self.residual(tokens[:fed])
        h = h if self.has_streams else self.output(h, "model.")
        for _ in range(depth):
            y = self.draft_layer(h, tokens[1 : len(h) + 1])
            h = np.concatenate([h, (y if self.has_streams else self.output(y, "mtp."))[-1:]])
        return self.linear(self.output(y[-depth:], "mtp."), "lm_head")
