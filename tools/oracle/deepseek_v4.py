"""DeepSeek V4's forward pass in numpy float64, as plain as it can be written.

Every position's vectors are kept, so there is no ring and no open block. The residual is [tokens, M, D].
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from blocks import Blocks, read_streams, swiglu, write_streams
from checkpoint import Array
from network import Config, Indices, frequencies, mix_experts, rms, rope, softmax

DEFAULTS: Config = {
    "hidden_act": "silu",
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "tie_word_embeddings": False,
}
INDEXED_RATIO = 4  # these layers have an indexer, and their blocks overlap


class DeepseekV4(Blocks):
    MARKOV_NAMES = ("markov_w1", "markov_w2")

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, DEFAULTS, {key: [value] for key, value in DEFAULTS.items()})

    def compress(self, x: Array, at: str, r: int, f: Array) -> Array:
        """One row for each finished block of r tokens."""
        v = self.linear(x, at + "wkv")
        z = self.linear(x, at + "wgate") + self.weights.tensor(at + "ape")[np.arange(len(x)) % r]
        d = len(self.weights.weight(at + "norm"))
        pairs, rows = np.stack([v, z]), np.empty((len(x) // r, d))
        for j in range(len(rows)):
            pool = pairs[:, j * r : (j + 1) * r, -d:]
            if r == INDEXED_RATIO and j > 0:
                pool = np.concatenate([pairs[:, (j - 1) * r : j * r, :d], pool], axis=1)
            rows[j] = (pool[0] * softmax(pool[1], axis=0)).sum(0)
        return rope(self.norm(rows, at + "norm"), r * f)

    def index(self, x: Array, qr: Array, at: str, r: int, f: Array) -> list[Indices]:
        """For each token, the compressed rows that it attends to."""
        visible = (np.arange(len(x)) + 1) // r
        if r != INDEXED_RATIO:
            return [np.arange(n) for n in visible]
        k = self.compress(x, at + "compressor.", r, f)
        q = rope(self.linear(qr, at + "wq_b").reshape(len(x), self.config["index_n_heads"], -1), f)
        w = self.linear(x, at + "weights_proj")
        return [self.select.keys(q[t], w[t], k[:n], self.config["index_topk"]) for t, n in enumerate(visible)]

    def chosen_rows(self, x: Array, qr: Array, at: str, r: int, f: Array) -> list[Array]:
        rows = self.compress(x, at + "compressor.", r, f)
        return [rows[j] for j in self.index(x, qr, at + "indexer.", r, f)]

    def scale_queries(self, q: Array) -> Array:
        return rms(q, self.config["rms_norm_eps"])

    def attention(self, x: Array, at: str, r: int, context: Array | None = None) -> Array:
        """Given DSpark's context, x is a block after it, and every row sees the same."""
        config, block = self.config, len(x)
        if context is not None:
            x = np.vstack([context, x])
        theta = config["compress_rope_theta" if r else "rope_theta"]
        f = frequencies(config["qk_rope_head_dim"], theta, config.get("rope_scaling") if r else None)
        qr = self.norm(self.linear(x, at + "wq_a"), at + "q_norm")
        q = self.linear(qr, at + "wq_b").reshape(len(x), -1, config["head_dim"])
        q = rope(self.scale_queries(q), f)
        kv = rope(self.norm(self.linear(x, at + "wkv"), at + "kv_norm"), f)

        seen = [kv[: t + 1][-config["sliding_window"] :] for t in range(len(x))]
        if context is not None:
            seen = [kv[-config["sliding_window"] - block :]] * len(x)
        if r:
            seen = [
                np.concatenate(both) for both in zip(seen, self.chosen_rows(x, qr, at, r, f), strict=True)
            ]
        sink, o = self.weights.tensor(at + "attn_sink"), np.empty_like(q)
        for t, s in enumerate(seen):
            scores = q[t] @ s.T / np.sqrt(config["head_dim"])
            o[t] = softmax(np.column_stack([scores, sink]))[:, :-1] @ s

        o = rope(o, -f).reshape(len(x), config["o_groups"], -1)
        wo_a = self.weights.weight(at + "wo_a").reshape(config["o_groups"], config["o_lora_rank"], -1)
        return self.linear(np.einsum("goi,tgi->tgo", wo_a, o).reshape(len(x), -1), at + "wo_b")[-block:]

    def expert(self, x: Array, at: str) -> Array:
        return swiglu(x, self.matrices(at, ("w1", "w3", "w2")), self.config["swiglu_limit"])

    def moe(self, x: Array, at: str, hashed_tokens: list[int] | None) -> Array:
        config, k = self.config, self.config["num_experts_per_tok"]
        s = np.sqrt(np.logaddexp(0, self.linear(x, at + "gate")))
        if hashed_tokens:
            chosen = self.weights.stored[at + "gate.tid2eid"][hashed_tokens]
        else:
            z = s + self.weights.tensor(at + "gate.bias")
            chosen = self.select.experts(
                z, config.get("dspark_num_experts_per_tok", k) if at.startswith("mtp.") else k
            )
        u = np.take_along_axis(s, chosen, -1)
        u *= config["routed_scaling_factor"] / u.sum(-1, keepdims=True)
        y = mix_experts(x, chosen, u, lambda rows, e: self.expert(rows, f"{at}experts.{e}."))
        return y + self.expert(x, at + "shared_experts.") if config["n_shared_experts"] else y

    def hyper_connect(
        self, streams: Array, at: str, name: str, sublayer: Callable[[Array, str], Array]
    ) -> Array:
        pre, post, c = self.mix(streams, f"{at}hc_{name}_")
        y = sublayer(self.norm(self.read(streams, pre), f"{at}{name}_norm"), f"{at}{name}.")
        return write_streams(streams, y, post, c)

    def read(self, streams: Array, pre: Array) -> Array:
        return read_streams(streams, pre)

    def collapse(self, streams: Array, at: str) -> Array:
        return read_streams(streams, *self.mix(streams, at + "hc_head_"))

    def embed(self, tokens: list[int]) -> Array:
        return self.weights.weight("embed", tokens)[:, None].repeat(self.config["hc_mult"], axis=1)

    def layer(
        self,
        streams: Array,
        at: str,
        r: int = 0,
        hashed: list[int] | None = None,
        context: Array | None = None,
    ) -> Array:
        streams = self.hyper_connect(streams, at, "attn", partial(self.attention, r=r, context=context))
        return self.hyper_connect(streams, at, "ffn", partial(self.moe, hashed_tokens=hashed))

    def layer_outputs(self, tokens: list[int]) -> list[Array]:
        config, outputs = self.config, [self.embed(tokens)]
        for n in range(config["num_hidden_layers"]):
            hashed = tokens if n < config["num_hash_layers"] else None
            outputs.append(self.layer(outputs[-1], f"layers.{n}.", config["compress_ratios"][n], hashed))
        return outputs[1:]

    def output(self, streams: Array, at: str = "") -> tuple[Array, Array]:
        """The collapsed streams, and their logits."""
        h = self.collapse(streams, at)
        return h, self.linear(self.norm(h, at + "norm"), "head")

    def logits(self, tokens: list[int]) -> Array:
        return self.output(self.layer_outputs(tokens)[-1])[1]

    def tapped(self, tokens: list[int]) -> list[Array]:
        """For each layer, the streams that DSpark would read."""
        return self.layer_outputs(tokens)

    def dspark(self, tokens: list[int], fed: int, depth: int) -> Array:
        config, outputs = self.config, self.tapped(tokens[:fed])
        taps = np.hstack([outputs[n].mean(1) for n in config["dspark_target_layer_ids"]])
        context = self.norm(self.linear(taps, "mtp.0.main_proj"), "mtp.0.main_norm")
        streams = self.embed(
            [tokens[fed]] + [config["dspark_noise_token_id"]] * (config["dspark_block_size"] - 1)
        )
        for n in range(len(config["compress_ratios"]) - config["num_hidden_layers"]):
            at = f"mtp.{n}."
            streams = self.layer(streams, at, context=context)
        h, logits = (rows[:depth] for rows in self.output(streams, at))
        markov_in, markov_out = (f"{at}markov_head.{name}" for name in self.MARKOV_NAMES)
        markov = self.weights.weight(markov_in, tokens[fed : fed + depth])
        confidence = self.linear(np.hstack([h, markov]), at + "confidence_head.proj")
        return np.hstack([confidence, logits + self.linear(markov, markov_out)])

    def drafts(self, tokens: list[int], fed: int, depth: int) -> Array:
        """[depth, vocabulary]: the head's logits after `fed` tokens, given the true ones as drafts.

        DSpark's confidence is one more column, in front.
        """
        if "dspark_block_size" in self.config:
            return self.dspark(tokens, fed, depth)
        streams = self.layer_outputs(tokens[:fed])[-1]
        for _ in range(depth):
            token = self.linear(
                self.norm(self.embed(tokens[1 : len(streams) + 1]), "mtp.0.enorm"), "mtp.0.e_proj"
            )
            mixed = token + self.linear(self.norm(streams, "mtp.0.hnorm"), "mtp.0.h_proj")
            streams = np.concatenate([streams, self.layer(mixed, "mtp.0.")[-1:]])
        return self.output(streams[fed:], "mtp.0.")[1]
