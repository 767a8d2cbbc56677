"""Picks the oracle for a checkpoint."""

import json
from dataclasses import dataclass
from pathlib import Path

from checkpoint import Array
from deepseek_v4 import DeepseekV4
from deepseek_v41 import DeepseekV41
from glm5 import Glm5
from kimi_k3 import KimiK3
from qwen4 import Qwen4

# Below this margin a float32 router or indexer may choose otherwise than the oracle, without being wrong.
SAFE_MARGIN = 2e-4
NUMPY_ORACLES: dict[str, type[DeepseekV4 | Glm5 | KimiK3 | Qwen4]] = {
    "deepseek_v32": Glm5,
    "deepseek_v4": DeepseekV4,
    "deepseek_v41": DeepseekV41,
    "glm5_next": Glm5,
    "glm_moe_dsa": Glm5,
    "hy_v4": Glm5,
    "kimi_k3": KimiK3,
    "kimi_k31": KimiK3,
    "qwen4_exp": Qwen4,
}


@dataclass
class Expected:
    logits: Array  # [tokens, vocabulary]
    margin: float  # the least lead of a chosen expert, group or key over one passed over; inf if none was


def expect(folder: Path, tokens: list[int]) -> Expected:
    if oracle := NUMPY_ORACLES.get(json.loads((folder / "config.json").read_text())["model_type"]):
        network = oracle(folder)
        return Expected(network.logits(tokens), network.select.margin)
    from hugging_face import Transformers  # here, so that the others need no torch

    model = Transformers(folder)
    return Expected(model.logits(tokens), model.select.margin)
