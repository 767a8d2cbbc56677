"""The forward pass of any model that transformers knows, with eager attention."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from checkpoint import Array
from network import Selector, sigmoid

FLOAT64_LIMIT_BYTES = 1 << 28  # larger checkpoints run in float32, to fit in memory


class Transformers:
    def __init__(self, folder: Path) -> None:
        small = sum(shard.stat().st_size for shard in folder.glob("*.safetensors")) < FLOAT64_LIMIT_BYTES
        self.model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float64 if small else torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
        # transformers would fill a missing tensor with random numbers and carry on.
        if any(report.values()):
            raise ValueError(f"{folder} does not have the tensors that transformers expects: {report}")
        self.select = Selector()
        for module in self.model.modules():
            if type(module).__name__.lower().endswith("topkrouter"):
                module.register_forward_hook(self.note_margin)

    def note_margin(self, router: Any, _inputs: object, outputs: Any) -> None:
        """Repeats the router's choice, to learn how close it was."""
        logits = np.asarray(outputs[0], np.float64)
        if hasattr(router, "e_score_correction_bias"):
            scores = sigmoid(logits) + router.e_score_correction_bias.numpy()
            self.select.experts(scores, router.top_k, router.num_group, router.topk_group)
        else:
            self.select.experts(logits, router.top_k)

    def logits(self, tokens: list[int]) -> Array:
        with torch.inference_mode():
            return np.asarray(self.model(torch.tensor([tokens]), use_cache=False).logits[0], np.float64)
