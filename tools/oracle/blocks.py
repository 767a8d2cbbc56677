"""The parts that several families' oracles have."""

from collections.abc import Callable
from itertools import count, islice
from math import isqrt

import numpy as np

from checkpoint import Array
from network import Indices, Network, rms, sigmoid, silu, softmax

UNIT_EPS = 1e-6  # of the delta rule's unit vectors, whatever rms_norm_eps says


def unit(x: Array) -> Array:
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + UNIT_EPS)


def swiglu(x: Array, matrices: list[Array], limit: float = np.inf) -> Array:
    gate, up, down = matrices
    return (silu((x @ gate.T).clip(max=limit)) * (x @ up.T).clip(-limit, limit)) @ down.T


def convolve(x: Array, weight: Array, dilation: int = 1) -> Array:
    """Causal, channel by channel, and then SiLU."""
    taps = weight[:, 0].T
    y = np.pad(x, (((len(taps) - 1) * dilation, 0), (0, 0)))
    return silu(np.sum([tap * y[j * dilation :][: len(x)] for j, tap in enumerate(taps)], axis=0))


def delta_rule(q: Array, k: Array, v: Array, g: Array, beta: Array) -> Array:
    """Token by token. q, k and v are [tokens, heads, d]; the log decay g has d or 1 values for a head."""
    _, heads, d = v.shape
    q, k = unit(q) / np.sqrt(d), unit(k)
    state, o = np.zeros((heads, d, d)), np.empty_like(v)
    for t in range(len(v)):
        state *= np.exp(g[t])[:, :, None]
        u = beta[t][:, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
        state += np.einsum("hk,hv->hkv", k[t], u)
        o[t] = np.einsum("hkv,hk->hv", state, q[t])
    return o


def pools(x: Array, size: int) -> Array:
    """[whole pools, size, ...]"""
    return x[: len(x) // size * size].reshape(-1, size, *x.shape[1:])


def table_rows(
    history: list[list[int]], multipliers: list[int], least: int, heads: int, index: int
) -> Indices:
    """[tokens, (N - 1) heads]: the rows of the index-th n-gram table. A history starts with its token."""
    columns = (len(multipliers) - 1) * heads
    every_prime = (n for n in count(max(least, 2)) if all(n % d for d in range(2, isqrt(n) + 1)))
    primes = list(islice(every_prime, index * columns, (index + 1) * columns))
    hashes = np.bitwise_xor.accumulate(np.array(history) * np.array(multipliers), axis=1)[:, 1:]
    return hashes.repeat(heads, axis=1) % primes + np.cumsum([0, *primes[:-1]])


def gated_value(streams: Array, keys: Array, value: Array) -> Array:
    """What a table's value gives each of the normed streams, by its product with that stream's normed key."""
    a = (streams * keys).sum(-1, keepdims=True) / np.sqrt(value.shape[-1])
    return sigmoid(np.sign(a) * np.sqrt(np.maximum(abs(a), 1e-6))) * value[:, None]


class Blocks(Network):
    def matrices(
        self, at: str, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    ) -> list[Array]:
        return [self.weights.weight(at + name) for name in names]

    def kda(self, x: Array, at: str) -> Array:
        config = self.config["linear_attn_config"]
        heads, d = config["num_heads"], config["head_dim"]
        q, k, v = (
            convolve(self.linear(x, f"{at}{name}_proj"), self.weights.weight(f"{at}{name}_conv1d")).reshape(
                -1, heads, d
            )
            for name in "qkv"
        )
        z = self.linear(x, at + "f_a_proj", at + "f_b_proj") + self.weights.tensor(at + "dt_bias")
        z = z.reshape(-1, heads, d)
        rate = np.exp(self.weights.tensor(at + "A_log").ravel()[:heads, None])
        bound = config.get("gate_lower_bound")
        g = -rate * np.logaddexp(0, z) if bound is None else bound * sigmoid(rate * z)
        o = delta_rule(q, k, v, g, sigmoid(self.linear(x, at + "b_proj")))

        gate_path = ["g_proj"] if config.get("use_full_rank_gate") else ["g_a_proj", "g_b_proj"]
        gate = sigmoid(self.linear(x, *(at + name for name in gate_path)))
        return self.linear(self.norm(o, at + "o_norm").reshape(len(x), -1) * gate, at + "o_proj")

    def positions(self, q: Array, w: Array, keys: Array, budget: int, pool: int) -> list[Indices]:
        """For each token, the positions of its best whole pools, and those after the last of these."""
        seen = []
        for t in range(len(q)):
            whole = (t + 1) // pool
            chosen = self.select.keys(q[t], w[t], keys[:whole], budget // pool)
            seen.append(np.append(chosen[:, None] * pool + np.arange(pool), np.arange(whole * pool, t + 1)))
        return seen

    def index_positions(
        self, x: Array, cq: Array, at: str, budget: int, eps: float, turn: Callable[[Array], Array] = np.copy
    ) -> list[Indices]:
        """The indexer beside latent attention."""
        k = self.linear(x, at + "wk")
        k = self.norm(k - k.mean(-1, keepdims=True), at + "k_norm", eps) + self.weights.tensor(
            at + "k_norm.bias"
        )
        q, k = turn(self.linear(cq, at + "wq_b").reshape(len(x), -1, k.shape[1])), turn(k)
        pool = self.config.get("index_kpool", 1)
        if pool > 1:
            z = pools(x @ self.weights.tensor(at + "index_kpool_compress_gate").T, pool)
            k = (
                softmax(z + self.weights.tensor(at + "index_kpool_compress_ape"), axis=1) * pools(k, pool)
            ).sum(1)
        return self.positions(q, self.linear(x, at + "weights_proj"), k, budget, pool)

    def mix(self, streams: Array, at: str) -> list[Array]:
        """A hyper-connection's pre; and its post and C, unless it only reads. Streams are [tokens, M, D]."""
        config, m = self.config, streams.shape[1]
        fn, scale, base = (self.weights.tensor(at + name) for name in ("fn", "scale", "base"))
        sizes, eps = [m, m, m * m][: len(scale)], config["hc_eps"]
        logits = (
            rms(streams.reshape(len(streams), -1), config["rms_norm_eps"]) @ fn.T * scale.repeat(sizes) + base
        )
        pre, post, c = np.split(logits, [m, 2 * m], axis=-1)
        if len(scale) == 1:
            return [sigmoid(pre) + eps]
        if len(scale) == 2:  # Hy4
            return [
                sigmoid(pre) + eps,
                config["hc_magnitude"] * sigmoid(post) + eps,
                np.tile(np.eye(m), (len(pre), 1, 1)),
            ]
        c = softmax(c.reshape(-1, m, m)) + eps
        for axis in [1] + [2, 1] * (config["hc_sinkhorn_iters"] - 1):
            c /= c.sum(axis, keepdims=True) + eps
        return [sigmoid(pre) + eps, 2 * sigmoid(post), c]


def read_streams(streams: Array, pre: Array) -> Array:
    return np.einsum("tj,tjd->td", pre, streams)


def write_streams(streams: Array, y: Array, post: Array, c: Array) -> Array:
    return np.einsum("tk,td->tkd", post, y) + np.einsum("tjk,tjd->tkd", c, streams)
