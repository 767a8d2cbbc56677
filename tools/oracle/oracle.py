"""Picks the oracle for a checkpoint."""

import json
from dataclasses import dataclass
from pathlib import Path

from checkpoint import Array
from kimi_k3 import KimiK3

# A float32 router may choose otherwise than the oracle below this margin, without being wrong.
SAFE_MARGIN = 2e-4


@dataclass
class Expected:
    logits: Array  # [tokens, vocabulary]
    router_margin: float  # the least lead of a chosen expert over one passed over; inf without routers


def expect(folder: Path, tokens: list[int]) -> Expected:
    if json.loads((folder / "config.json").read_text())["model_type"] in ("kimi_k3", "kimi_linear"):
        kimi = KimiK3(folder)
        return Expected(kimi.logits(tokens), kimi.router_margin)
    from hugging_face import Transformers  # here, so that Kimi needs no torch

    model = Transformers(folder)
    return Expected(model.logits(tokens), model.router_margin)
