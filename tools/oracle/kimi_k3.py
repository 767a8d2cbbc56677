"""Kimi K3's and K3.1's forward pass in numpy float64, as plain as it can be written.

KDA runs token by token and MLA expands every key and value, so neither shares a shortcut with the engine.
"""

from pathlib import Path

import numpy as np

from blocks import Blocks
from checkpoint import Array
from network import Config, Indices, mix_experts, sigmoid, silu, softmax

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
FIXED_EPS = 1e-6  # of K3's two norms in MLA, whatever rms_norm_eps says


class KimiK3(Blocks):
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

    def mix_blocks(self, blocks: list[Array], p: Array, at: str) -> Array:
        """Attention residual: a softmax-weighted mean of the finished blocks and the running one."""
        if not blocks:
            return p
        v = np.stack([*blocks, p], axis=1)
        scores = self.linear(self.norm(v, at + "res_norm"), at + "res_proj")[..., 0]
        return np.einsum("tb,tbd->td", softmax(scores), v)

    def mla(self, x: Array, at: str) -> Array:
        config = self.config
        by_head = (len(x), config["num_attention_heads"], -1)
        dsa = config.get("dsa_config")
        eps, sees = config["rms_norm_eps"] if dsa else FIXED_EPS, np.tri(len(x), dtype=bool)
        if config["q_lora_rank"] is None:
            q = self.linear(x, at + "q_proj")
        else:
            cq = self.norm(self.linear(x, at + "q_a_proj"), at + "q_a_layernorm", eps)
            q = self.linear(cq, at + "q_b_proj")
        if dsa:
            seen = self.index_positions(x, cq, at + "indexer.", dsa["index_topk"], eps)
            sees = np.array([np.isin(range(len(x)), positions) for positions in seen])
        c, kr = np.split(self.linear(x, at + "kv_a_proj_with_mqa"), [config["kv_lora_rank"]], axis=-1)
        kv = self.linear(self.norm(c, at + "kv_a_layernorm", eps), at + "kv_b_proj")
        qn, qr = np.split(q.reshape(by_head), [config["qk_nope_head_dim"]], axis=-1)
        kn, v = np.split(kv.reshape(by_head), [config["qk_nope_head_dim"]], axis=-1)

        scores = np.einsum("thn,shn->hts", qn, kn) + np.einsum("thr,sr->hts", qr, kr)
        scores /= np.sqrt(config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
        attention = softmax(np.where(sees, scores, -np.inf))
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
            x = self.norm(self.mix_blocks(blocks, p, at + "self_attention_"), at + "input_layernorm")
            if config["attn_res_block_size"] and layer % config["attn_res_block_size"] == 0:
                blocks.append(p)
                p = np.zeros_like(p)
            attend = self.kda if layer + 1 in config["linear_attn_config"]["kda_layers"] else self.mla
            p = p + attend(x, at + "self_attn.")

            x = self.norm(self.mix_blocks(blocks, p, at + "mlp_"), at + "post_attention_layernorm")
            routed = config["num_experts"] and layer >= config["first_k_dense_replace"]
            p = p + (self.moe(x, at + "block_sparse_moe.") if routed else self.mlp(x, at + "mlp."))
        x = self.norm(self.mix_blocks(blocks, p, "model.output_attn_"), "model.norm")
        return self.linear(x, "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head")
