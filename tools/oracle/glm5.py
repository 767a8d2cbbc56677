"""The forward pass of GLM-5, DeepSeek V3.2, GLM-5.3-Flash and Hy4 in numpy float64, as plain as it can be.

Attention runs token by token over expanded keys and values, where the engine absorbs them.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from blocks import Blocks, read_streams, swiglu, write_streams
from checkpoint import Array
from network import Config, Indices, frequencies, mix_experts, rope, sigmoid, softmax

DEFAULTS: Config = {
    "hidden_act": "silu",
    "index_skip_topk_offset": 2,
    "index_topk_freq": 1,
    "rope_interleave": True,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": False,
}
SUPPORTED: dict[str, list[object]] = {
    "hidden_act": ["silu"],
    "rope_interleave": [True],
    "scoring_func": ["sigmoid"],
    "tie_word_embeddings": [False],
}
KEY_NORM_EPS = 1e-6  # of the indexer's layer norm, whatever rms_norm_eps says


class Glm5(Blocks):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, DEFAULTS, SUPPORTED)
        config = self.config
        config.setdefault("indexer_rope_interleave", self.model_type != "deepseek_v32")
        self.is_hy4 = self.model_type.startswith("hy_v4")
        self.seen: list[Indices] = []  # the last indexer's choice
        turning = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
        yarn = turning if turning.get("rope_type", turning.get("type")) == "yarn" else None
        self.f = frequencies(config["qk_rope_head_dim"], turning.get("rope_theta", 1), yarn)
        self.softmax_scale = (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** -0.5
        if yarn:
            if yarn["mscale"] != yarn["mscale_all_dim"]:
                raise ValueError(f"{folder}: mscale differs from mscale_all_dim")
            self.softmax_scale *= (1 + 0.1 * yarn["mscale_all_dim"] * np.log(yarn["factor"])) ** 2

    def has_indexer(self, layer: int) -> bool:
        config = self.config
        if layer == config["num_hidden_layers"]:  # the draft layer
            return True
        if kinds := config.get("indexer_types") or config.get("index_topk_pattern"):
            return kinds[layer] in ("full", "F")
        return max(layer - config["index_skip_topk_offset"] + 1, 0) % config["index_topk_freq"] == 0

    def attention(self, x: Array, at: str, layer: int) -> Array:
        config = self.config
        if config.get("layer_types", [])[layer:][:1] == ["linear_attention"]:
            return self.kda(x, at)
        cq = self.norm(self.linear(x, at + "q_a_proj"), at + "q_a_layernorm")
        if self.has_indexer(layer):
            turn = partial(
                rope, f=self.f, first=not self.is_hy4, interleaved=config["indexer_rope_interleave"]
            )
            self.seen = self.index_positions(x, cq, at + "indexer.", config["index_topk"], KEY_NORM_EPS, turn)
        return self.mla(x, cq, at)

    def mla(self, x: Array, cq: Array, at: str) -> Array:
        config = self.config
        by_head = (len(x), config["num_attention_heads"], -1)
        c, kr = np.split(self.linear(x, at + "kv_a_proj_with_mqa"), [config["kv_lora_rank"]], axis=-1)
        kv = self.linear(self.norm(c, at + "kv_a_layernorm"), at + "kv_b_proj").reshape(by_head)
        kn, v = np.split(kv, [config["qk_nope_head_dim"]], axis=-1)
        k = rope(np.concatenate([kn, kr[:, None].repeat(by_head[1], axis=1)], axis=-1), self.f)
        q = rope(self.linear(cq, at + "q_b_proj").reshape(by_head), self.f)

        sinks = (
            self.weights.tensor(at + "learnable_sink_param") if self.is_hy4 else np.full(by_head[1], -np.inf)
        )
        o = np.empty_like(v)
        for t, s in enumerate(self.seen):
            scores = self.softmax_scale * np.einsum("hd,shd->hs", q[t], k[s])
            o[t] = np.einsum("hs,shv->hv", softmax(np.column_stack([scores, sinks]))[:, :-1], v[s])
        gate = sigmoid(self.linear(x, at + "linear_gate")) if self.is_hy4 else 1
        return self.linear(o.reshape(len(x), -1) * gate, at + "o_proj")

    def mlp(self, x: Array, at: str) -> Array:
        """Dense or shared, which Hy4 does not clamp."""
        return swiglu(
            x, self.matrices(at), np.inf if self.is_hy4 else self.config.get("swiglu_limit", np.inf)
        )

    def moe(self, x: Array, at: str) -> Array:
        config = self.config
        s = sigmoid(self.linear(x, at + "gate"))
        z = s + self.weights.tensor(at + "gate.e_score_correction_bias")
        groups = config["n_group"], config["topk_group"]
        chosen = self.select.experts(z, config["num_experts_per_tok"], *groups)
        u = np.take_along_axis(s, chosen, -1)
        if config["norm_topk_prob"]:
            u /= u.sum(-1, keepdims=True) + 1e-20
        u *= config["routed_scaling_factor"]
        limit = config.get("swiglu_limit", np.inf)
        y = mix_experts(
            x, chosen, u, lambda rows, e: swiglu(rows, self.weights.expert(at + "experts.", e), limit)
        )
        return y + self.mlp(x, at + "shared_experts.") if config["n_shared_experts"] else y

    def sublayer(self, h: Array, connection: str, norm: str, compute: Callable[[Array], Array]) -> Array:
        """h is [tokens, D], or [tokens, M, D] with hyper-connections."""
        if h.ndim == 2:
            return h + compute(self.norm(h, norm))
        pre, post, c = self.mix(h, connection)
        return write_streams(h, compute(self.norm(read_streams(h, pre), norm)), post, c)

    def layer(self, h: Array, at: str, layer: int) -> Array:
        config = self.config
        first, second = (
            ("hc_attn_layer.hc_pre.hc_", "hc_mlp_layer.hc_pre.hc_")
            if self.is_hy4
            else ("hc_attn_", "hc_ffn_")
        )
        attention = partial(self.attention, at=at + "self_attn.", layer=layer)
        h = self.sublayer(h, at + first, at + "input_layernorm", attention)
        kinds = config.get("mlp_layer_types") or ["dense"] * config["first_k_dense_replace"]
        feed_forward = partial(self.mlp if kinds[layer:][:1] == ["dense"] else self.moe, at=at + "mlp.")
        return self.sublayer(h, at + second, at + "post_attention_layernorm", feed_forward)

    def hidden(self, tokens: list[int]) -> Array:
        h = self.weights.weight("model.embed_tokens", tokens)
        if streams := self.config.get("hc_mult"):
            h = h[:, None].repeat(streams, axis=1)
        for layer in range(self.config["num_hidden_layers"]):
            h = self.layer(h, f"model.layers.{layer}.", layer)
        if streams:
            h = read_streams(h, *self.mix(h, "model.hc_head.hc_head_")) if self.is_hy4 else h.mean(1)
        return self.norm(h, "model.norm")

    def logits(self, tokens: list[int]) -> Array:
        return self.linear(self.hidden(tokens), "lm_head")

    def drafts(self, tokens: list[int], fed: int, depth: int) -> Array:
        """[depth, vocabulary]: the head's logits after `fed` tokens, given the true ones as drafts."""
        layer = self.config["num_hidden_layers"]
        at, norm = (
            ("model.mtp_layers.0.", "final_layernorm")
            if self.is_hy4
            else (f"model.layers.{layer}.", "shared_head.norm")
        )
        g = self.hidden(tokens[:fed])
        for _ in range(depth):
            embedded = self.weights.weight("model.embed_tokens", tokens[1 : len(g) + 1])
            both = np.hstack([self.norm(embedded, at + "enorm"), self.norm(g, at + "hnorm")])
            h = self.layer(self.linear(both, at + "eh_proj"), at, layer)
            g = np.vstack([g, self.norm(h[-1:], at + norm)])
        return self.linear(g[fed:], "lm_head")
