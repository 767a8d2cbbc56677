"""The forward pass of GLM-5 and DeepSeek V3.2 in numpy float64, as plain as it can be written.

Attention runs token by token over expanded keys and values, where the engine absorbs them.
"""

from pathlib import Path

import numpy as np

from checkpoint import Array
from network import Config, Indices, Network, frequencies, mix_experts, rope, sigmoid, silu, softmax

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


class Glm5(Network):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, DEFAULTS, SUPPORTED)
        config = self.config
        config.setdefault("indexer_rope_interleave", config["model_type"] == "glm_moe_dsa")
        turning = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
        yarn = turning if turning.get("rope_type", turning.get("type")) == "yarn" else None
        self.f = frequencies(config["qk_rope_head_dim"], turning["rope_theta"], yarn)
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

    def index(self, x: Array, cq: Array, at: str) -> list[Indices]:
        """For each token, the positions that it attends to."""
        k = self.linear(x, at + "wk")
        k = self.norm(k - k.mean(-1, keepdims=True), at + "k_norm", KEY_NORM_EPS)
        k += self.weights.tensor(at + "k_norm.bias")
        q = self.linear(cq, at + "wq_b").reshape(len(x), self.config["index_n_heads"], -1)
        interleaved = self.config["indexer_rope_interleave"]
        q, k = (rope(y, self.f, first=True, interleaved=interleaved) for y in (q, k))
        w = self.linear(x, at + "weights_proj")
        return [self.select.keys(q[t], w[t], k[: t + 1], self.config["index_topk"]) for t in range(len(x))]

    def mla(self, x: Array, cq: Array, seen: list[Indices], at: str) -> Array:
        config = self.config
        by_head = (len(x), config["num_attention_heads"], -1)
        c, kr = np.split(self.linear(x, at + "kv_a_proj_with_mqa"), [config["kv_lora_rank"]], axis=-1)
        kv = self.linear(self.norm(c, at + "kv_a_layernorm"), at + "kv_b_proj").reshape(by_head)
        kn, v = np.split(kv, [config["qk_nope_head_dim"]], axis=-1)
        k = rope(np.concatenate([kn, kr[:, None].repeat(by_head[1], axis=1)], axis=-1), self.f)
        q = rope(self.linear(cq, at + "q_b_proj").reshape(by_head), self.f)

        o = np.empty_like(v)
        for t, s in enumerate(seen):
            p = softmax(self.softmax_scale * np.einsum("hd,shd->hs", q[t], k[s]))
            o[t] = np.einsum("hs,shv->hv", p, v[s])
        return self.linear(o.reshape(len(x), -1), at + "o_proj")

    def mlp(self, x: Array, at: str) -> Array:
        hidden = silu(self.linear(x, at + "gate_proj")) * self.linear(x, at + "up_proj")
        return self.linear(hidden, at + "down_proj")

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
        y = mix_experts(x, chosen, u, lambda rows, e: self.mlp(rows, f"{at}experts.{e}."))
        return y + self.mlp(x, at + "shared_experts.") if config["n_shared_experts"] else y

    def layers(self, h: Array, layers: range) -> Array:
        for layer in layers:
            at = f"model.layers.{layer}."
            x = self.norm(h, at + "input_layernorm")
            cq = self.norm(self.linear(x, at + "self_attn.q_a_proj"), at + "self_attn.q_a_layernorm")
            if self.has_indexer(layer):
                seen = self.index(x, cq, at + "self_attn.indexer.")
            h += self.mla(x, cq, seen, at + "self_attn.")

            feed_forward = self.mlp if layer < self.config["first_k_dense_replace"] else self.moe
            h += feed_forward(self.norm(h, at + "post_attention_layernorm"), at + "mlp.")
        return h

    def hidden(self, tokens: list[int]) -> Array:
        h = self.weights.weight("model.embed_tokens", tokens)
        return self.norm(self.layers(h, range(self.config["num_hidden_layers"])), "model.norm")

    def logits(self, tokens: list[int]) -> Array:
        return self.linear(self.hidden(tokens), "lm_head")

    def drafts(self, tokens: list[int], fed: int, depth: int) -> Array:
        """[depth, vocabulary]: the head's logits after `fed` tokens, given the true ones as drafts."""
        layer = self.config["num_hidden_layers"]
        at, g = f"model.layers.{layer}.", self.hidden(tokens[:fed])
        for _ in range(depth):
            embedded = self.weights.weight("model.embed_tokens", tokens[1 : len(g) + 1])
            both = np.hstack([self.norm(embedded, at + "enorm"), self.norm(g, at + "hnorm")])
            h = self.layers(self.linear(both, at + "eh_proj"), range(layer, layer + 1))
            g = np.vstack([g, self.norm(h[-1:], at + "shared_head.norm")])
        return self.linear(g[fed:], "lm_head")
