"""The forward pass of any model that transformers knows, with eager attention."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from checkpoint import Array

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
        self.router_margin = np.inf  # the least lead so far of a chosen expert over one passed over
        for module in self.model.modules():
            if type(module).__name__.endswith("TopKRouter"):
                module.register_forward_hook(self.note_margin)

    def note_margin(self, router: Any, _inputs: object, outputs: Any) -> None:
        ranked, k = outputs[0].sort(descending=True).values, router.top_k
        if k < ranked.shape[1]:
            self.router_margin = min(self.router_margin, float((ranked[:, k - 1] - ranked[:, k]).min()))

    def logits(self, tokens: list[int]) -> Array:
        with torch.inference_mode():
            return np.asarray(self.model(torch.tensor([tokens]), use_cache=False).logits[0], np.float64)
