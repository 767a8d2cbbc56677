"""DeepSeek V4.1's forward pass, as its differences from V4's. Every position runs every layer."""

import re
import unicodedata
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from blocks import gated_value, pools, read_streams, table_rows
from checkpoint import Array
from deepseek_v4 import DeepseekV4
from network import Indices, rms, rope, softmax


def token_classes(folder: Path) -> list[int]:
    """Tokens that differ only by case, accents or blanks share a class."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    numbers: dict[str, int] = {}
    classes = []
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        letters = (c for c in unicodedata.normalize("NFKD", text) if unicodedata.category(c)[0] != "M")
        folded = re.sub(r"[ \t\r\n]+", " ", "".join(c.lower() for c in letters))
        # Python would also strip the separators 1C to 1F, which are not Unicode's white space.
        key = folded if folded == " " else re.sub(r"^[^\S\x1c-\x1f]+|[^\S\x1c-\x1f]+$", "", folded) or text
        classes.append(
            numbers.setdefault(tokenizer.id_to_token(token) if "\ufffd" in text else key, len(numbers))
        )
    return classes


class DeepseekV41(DeepseekV4):
    MARKOV_NAMES = ("embed", "head")

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.classes = token_classes(folder)
        # What the layers below have left.
        self.pre = self.rows = self.keys = np.empty(0)
        self.chosen: list[Indices] = []
        self.candidates: list[Indices] = []
        self.inputs: list[Array] = []

    def make_rows(self, x: Array, at: str, r: int, f: Array) -> None:
        v = pools(self.linear(x, at + "compressor.wkv"), r)
        shares = softmax(pools(self.linear(x, at + "compressor.wgate"), r), axis=1) if r > 1 else 1
        c = self.norm((v * shares).sum(1), at + "compressor.norm")
        self.rows = rope(c, r * f)
        self.keys = rope(self.norm(self.linear(c, at + "indexer.wk"), at + "indexer.k_norm"), r * f)

    def best_blocks(self, scores: Array) -> Indices:
        """The rows of the newest block and of the best others."""
        size = self.config["candidate_block_size"]
        others = pools(scores[:-1], size).max(1)
        kept = self.select.top(others / (scores.std() or 1), self.config["candidate_topk_blocks"] - 1)
        return np.append(
            np.sort(kept)[:, None] * size + np.arange(size), np.arange(len(others) * size, len(scores))
        )

    def choose_rows(self, q: Array, w: Array, r: int, layer: int) -> None:
        source = self.config["candidate_source_layer_id"]
        visible = [np.arange((t + 1) // r) for t in range(len(q))]
        among = self.candidates if 0 <= source < layer else visible
        self.chosen = [
            j[self.select.keys(q[t], w[t], self.keys[j], self.config["index_topk"])]
            for t, j in enumerate(among)
        ]
        if layer == source:
            self.candidates = [
                self.best_blocks(w[t] @ np.maximum(q[t] @ self.keys[j].T, 0)) if len(j) else j
                for t, j in enumerate(visible)
            ]

    def chosen_rows(self, x: Array, qr: Array, at: str, r: int, f: Array) -> list[Array]:
        config, layer = self.config, int(at.split(".")[1])
        if layer in config["kv_source_layer_ids"]:
            self.make_rows(x, at, r, f)
        if layer in config["index_source_layer_ids"]:
            q = self.linear(qr, at + "indexer.wq_b").reshape(len(x), config["index_n_heads"], -1)
            self.choose_rows(rope(q, f), self.linear(x, at + "indexer.weights_proj"), r, layer)
        return [self.rows[j] for j in self.chosen]

    def scale_queries(self, q: Array) -> Array:
        return q

    def embed(self, tokens: list[int]) -> Array:
        self.pre = np.eye(self.config["hc_mult"])[[0] * len(tokens)]
        return super().embed(tokens)

    def read(self, streams: Array, pre: Array) -> Array:
        """With the pre of the sublayer before."""
        x, self.pre = read_streams(streams, self.pre), pre
        return x

    def collapse(self, streams: Array, at: str) -> Array:
        return read_streams(streams, self.pre)

    def engram(self, streams: Array, tokens: list[int], layer: int) -> Array:
        config, at = self.config, f"layers.{layer}.engram."
        n, eps = config["engram_max_ngram_size"], config["rms_norm_eps"]
        bound = (2**63 - 1) // config["engram_compressed_vocab_size"] // 2
        multipliers = 2 * np.random.default_rng(10007 * layer).integers(bound, size=n) + 1
        padded = [self.classes[token] for token in [config["engram_pad_token_id"]] * (n - 1) + tokens]
        history = [padded[t : t + n][::-1] for t in range(len(tokens))]
        index = config["engram_layer_ids"].index(layer)
        rows = table_rows(
            history, multipliers.tolist(), config["engram_vocab_size"], config["engram_n_heads"], index
        )
        e = self.weights.weight(at + "embed")[rows].reshape(len(tokens), -1)
        both = self.linear(e, at + "wkv").reshape(len(tokens), -1, streams.shape[-1])
        gains = self.weights.tensor(at + "q_weight") * self.weights.tensor(at + "k_weight")
        return streams + gated_value(rms(streams, eps) * gains, rms(both[:, :-1], eps), both[:, -1])

    def layer_outputs(self, tokens: list[int]) -> list[Array]:
        config, outputs, self.inputs = self.config, [self.embed(tokens)], []
        for n in range(config["num_hidden_layers"]):
            has_table = n in config["engram_layer_ids"]
            self.inputs.append(self.engram(outputs[-1], tokens, n) if has_table else outputs[-1])
            outputs.append(self.layer(self.inputs[-1], f"layers.{n}.", config["compress_ratios"][n]))
        return outputs[1:]

    def tapped(self, tokens: list[int]) -> list[Array]:
        self.layer_outputs(tokens)
        return self.inputs
