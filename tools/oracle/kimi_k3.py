"""Kimi K3's forward pass in numpy float64, as plain as it can be written.

KDA runs token by token and MLA expands every key and value, so neither shares a shortcut with the engine.
"""

from pathlib import Path

import numpy as np

from checkpoint import Array
from network import Config, Indices, Network, mix_experts, sigmoid, silu, softmax

# What Moonshot's code assumes for a switch that config.json leaves out.
DEFAULTS: Config = {
    "activation_situ_beta": None,
    "activation_situ_linear_beta": None,
    "attn_res_block_size": None,
    "first_k_dense_replace": 0,
    "hidden_act": "silu",
    "latent_moe_use_norm": False,
    "mla_use_nope": False,
    "mla_use_output_gate": False,
    "moe_layer_freq": 1,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "num_expert_group": 1,
    "num_experts": None,
    "num_shared_experts": 0,
    "q_lora_rank": None,
    "rms_norm_eps": 1e-6,
    "routed_expert_hidden_size": None,
    "routed_scaling_factor": 1.0,
    "tie_word_embeddings": False,
}
SUPPORTED: dict[str, list[object]] = {
    "hidden_act": ["situ", "silu"],
    "mla_use_nope": [True],
    "moe_layer_freq": [1],
    "moe_router_activation_func": ["sigmoid"],
    "num_expert_group": [1],
}
FIXED_EPS = 1e-6  # of MLA's two norms and KDA's unit vectors, whatever rms_norm_eps says


def unit(x: Array) -> Array:
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + FIXED_EPS)


class KimiK3(Network):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, DEFAULTS, SUPPORTED)

    def mlp(self, x: Array, at: str, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Array:
        gate, up, down = (at + name for name in names)
        g, u = self.linear(x, gate), self.linear(x, up)
        if self.config["hidden_act"] == "silu":
            return self.linear(silu(g) * u, down)
        a, b = self.config["activation_situ_beta"] or 1.0, self.config["activation_situ_linear_beta"]
        if b is not None:
            u = b * np.tanh(u / b)
        return self.linear(a * np.tanh(g / a) * sigmoid(g) * u, down)

    def mix(self, blocks: list[Array], p: Array, at: str) -> Array:
        """Attention residual: a softmax-weighted mean of the finished blocks and the running one."""
        if not blocks:
            return p
        v = np.stack([*blocks, p], axis=1)
        scores = self.linear(self.norm(v, at + "res_norm"), at + "res_proj")[..., 0]
        return np.einsum("tb,tbd->td", softmax(scores), v)

    def short_conv(self, x: Array, at: str) -> Array:
        taps = self.weights.weight(at + "conv1d")[:, 0].T
        y = np.pad(self.linear(x, at + "proj"), ((len(taps) - 1, 0), (0, 0)))
        return silu(np.sum([tap * y[j : j + len(x)] for j, tap in enumerate(taps)], axis=0))

    def kda(self, x: Array, at: str) -> Array:
        config = self.config["linear_attn_config"]
        heads, d = config["num_heads"], config["head_dim"]
        q, k, v = (self.short_conv(x, at + name).reshape(-1, heads, d) for name in ("q_", "k_", "v_"))
        q, k = unit(q) / np.sqrt(d), unit(k)
        z = self.linear(x, at + "f_a_proj", at + "f_b_proj") + self.weights.tensor(at + "dt_bias")
        z = z.reshape(-1, heads, d)
        rate = np.exp(self.weights.tensor(at + "A_log").ravel()[:heads, None])
        bound = config.get("gate_lower_bound")
        g = -rate * np.logaddexp(0, z) if bound is None else bound * sigmoid(rate * z)
        beta = sigmoid(self.linear(x, at + "b_proj"))

        state, o = np.zeros((heads, d, d)), np.empty_like(v)
        for t in range(len(x)):
            state *= np.exp(g[t])[:, :, None]
            u = beta[t][:, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
            state += np.einsum("hk,hv->hkv", k[t], u)
            o[t] = np.einsum("hkv,hk->hv", state, q[t])

        gate_path = ["g_proj"] if config.get("use_full_rank_gate") else ["g_a_proj", "g_b_proj"]
        gate = sigmoid(self.linear(x, *(at + name for name in gate_path)))
        return self.linear(self.norm(o, at + "o_norm").reshape(len(x), -1) * gate, at + "o_proj")

    def mla(self, x: Array, at: str) -> Array:
        config = self.config
        by_head = (len(x), config["num_attention_heads"], -1)
        if config["q_lora_rank"] is None:
            q = self.linear(x, at + "q_proj")
        else:
            q = self.norm(self.linear(x, at + "q_a_proj"), at + "q_a_layernorm", FIXED_EPS)
            q = self.linear(q, at + "q_b_proj")
        c, kr = np.split(self.linear(x, at + "kv_a_proj_with_mqa"), [config["kv_lora_rank"]], axis=-1)
        kv = self.linear(self.norm(c, at + "kv_a_layernorm", FIXED_EPS), at + "kv_b_proj")
        qn, qr = np.split(q.reshape(by_head), [config["qk_nope_head_dim"]], axis=-1)
        kn, v = np.split(kv.reshape(by_head), [config["qk_nope_head_dim"]], axis=-1)

        scores = np.einsum("thn,shn->hts", qn, kn) + np.einsum("thr,sr->hts", qr, kr)
        scores /= np.sqrt(config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
        attention = softmax(np.where(np.tri(len(x), dtype=bool), scores, -np.inf))
        o = np.einsum("hts,shv->thv", attention, v).reshape(len(x), -1)
        if config["mla_use_output_gate"]:
            o *= sigmoid(self.linear(x, at + "g_proj"))
        return self.linear(o, at + "o_proj")

    def route(self, x: Array, at: str) -> tuple[Indices, Array]:
        """The chosen experts and their weights, both [tokens, k]."""
        k = self.config["num_experts_per_token"]
        s = sigmoid(self.linear(x, at + "gate"))
        chosen = self.select.experts(s + self.weights.tensor(at + "gate.e_score_correction_bias"), k)
        w = np.take_along_axis(s, chosen, -1)
        if self.config["moe_renormalize"] and k > 1:
            w /= w.sum(-1, keepdims=True) + 1e-20
        return chosen, w * self.config["routed_scaling_factor"]

    def moe(self, x: Array, at: str) -> Array:
        latent = self.config["routed_expert_hidden_size"] is not None
        z = self.linear(x, at + "routed_expert_down_proj") if latent else x
        chosen, w = self.route(x, at)
        y = mix_experts(z, chosen, w, lambda rows, e: self.mlp(rows, f"{at}experts.{e}.", ("w1", "w3", "w2")))
        if latent:
            if self.config["latent_moe_use_norm"]:
                y = self.norm(y, at + "routed_expert_norm")
            y = self.linear(y, at + "routed_expert_up_proj")
        if self.config["num_shared_experts"]:
            y += self.mlp(x, at + "shared_experts.")
        return y

    def logits(self, tokens: list[int]) -> Array:
        config = self.config
        p = self.weights.weight("model.embed_tokens", tokens)
        blocks: list[Array] = []
        for layer in range(config["num_hidden_layers"]):
            at = f"model.layers.{layer}."
            x = self.norm(self.mix(blocks, p, at + "self_attention_"), at + "input_layernorm")
            if config["attn_res_block_size"] and layer % config["attn_res_block_size"] == 0:
                blocks.append(p)
                p = np.zeros_like(p)
            attend = self.kda if layer + 1 in config["linear_attn_config"]["kda_layers"] else self.mla
            p = p + attend(x, at + "self_attn.")

            x = self.norm(self.mix(blocks, p, at + "mlp_"), at + "post_attention_layernorm")
            routed = config["num_experts"] and layer >= config["first_k_dense_replace"]
            p = p + (self.moe(x, at + "block_sparse_moe.") if routed else self.mlp(x, at + "mlp."))
        x = self.norm(self.mix(blocks, p, "model.output_attn_"), "model.norm")
        return self.linear(x, "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head")
