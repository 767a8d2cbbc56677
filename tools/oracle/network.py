"""What the numpy oracles have in common.

Activations are [tokens, ...], starting at position 0; `at` is the prefix of a block's tensor names.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkpoint import Array, Checkpoint

Config = dict[str, Any]
Indices = NDArray[np.intp]


def sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def softmax(x: Array, axis: int = -1) -> Array:
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def rms(x: Array, eps: float) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def frequencies(width: int, theta: float, yarn: Config | None = None) -> Array:
    """The angle per position of each of rope's width / 2 pairs."""
    i = np.arange(width // 2)
    f = theta ** (-2 * i / width)
    if yarn is None:
        return f
    trained = yarn["original_max_position_embeddings"]
    turns = np.array([yarn["beta_fast"], yarn["beta_slow"]])
    fast, slow = width * np.log(trained / (2 * np.pi * turns)) / (2 * np.log(theta))
    ramp = np.interp(i, [max(np.floor(fast), 0), min(np.ceil(slow), width - 1)], [0, 1])
    return f * (1 - ramp + ramp / yarn["factor"])


def rope(x: Array, f: Array, *, first: bool = False, interleaved: bool = True) -> Array:
    """Turns pair i of x[t]'s last (or first) 2 len(f) values by t f[i]."""
    i = np.arange(len(f))
    a, b = np.array([2 * i, 2 * i + 1] if interleaved else [i, i + len(f)]) + (0 if first else -2 * len(f))
    y = x.copy()
    for t, row in enumerate(x):
        turned = (row[..., a] + 1j * row[..., b]) * np.exp(1j * t * f)
        y[t][..., a], y[t][..., b] = turned.real, turned.imag
    return y


class Selector:
    """Makes every discrete choice of a forward pass, and notes how close the closest was."""

    def __init__(self) -> None:
        self.margin = np.inf  # the least lead so far of something chosen over something passed over

    def top(self, scores: Array, k: int) -> Indices:
        """The k best of a vector; a tie goes to the lower index."""
        order = np.argsort(-scores, kind="stable")
        if k < len(scores):
            last, passed = scores[order[k - 1 : k + 1]]
            # A ReLU's zeros tie in any precision, so the risk is that another score joins them.
            lead = abs(scores[scores != 0]).min(initial=np.inf) if last == passed == 0 else last - passed
            self.margin = min(self.margin, lead)
        return order[:k]

    def experts(self, scores: Array, k: int, groups: int = 1, kept_groups: int = 1) -> Indices:
        """[tokens, k]: the best experts within the groups whose two best score highest."""
        chosen = []
        for grouped in scores.reshape(len(scores), groups, -1):
            kept = self.top(np.sort(grouped)[:, -2:].sum(-1), kept_groups)
            allowed = np.full_like(grouped, -np.inf)
            allowed[kept] = grouped[kept]
            chosen.append(self.top(allowed.ravel(), k))
        return np.array(chosen)

    def keys(self, q: Array, w: Array, keys: Array, k: int) -> Indices:
        """The indexer's k best keys for one token's q [heads, width] and w [heads].

        Scores have no natural unit, so their margin is in standard deviations.
        """
        if len(keys) <= k:
            return np.arange(len(keys))
        scores = w @ np.maximum(q @ keys.T, 0)
        return self.top(scores / (scores.std() or 1), k)


def mix_experts(x: Array, chosen: Indices, weights: Array, expert: Callable[[Array, int], Array]) -> Array:
    """y[t] = the sum over j of weights[t, j] expert(x[t], chosen[t, j])."""
    y = np.zeros_like(x)
    for e in np.unique(chosen):
        rows, slots = np.nonzero(chosen == e)
        np.add.at(y, rows, weights[rows, slots, None] * expert(x[rows], e))
    return y


class Network:
    def __init__(self, folder: Path, defaults: Config, supported: dict[str, list[object]]) -> None:
        config = json.loads((folder / "config.json").read_text())
        self.config = defaults | config.get("text_config", config)
        for key, values in supported.items():
            if self.config[key] not in values:
                raise ValueError(f"{folder}: {key} is {self.config[key]}, not one of {values}")
        self.model_type: str = config["model_type"]
        self.weights = Checkpoint(folder)
        self.select = Selector()

    def linear(self, x: Array, *modules: str) -> Array:
        for module in modules:
            x = x @ self.weights.weight(module).T
        return x

    def norm(self, x: Array, module: str, eps: float | None = None) -> Array:
        return self.weights.weight(module) * rms(x, eps or self.config["rms_norm_eps"])
