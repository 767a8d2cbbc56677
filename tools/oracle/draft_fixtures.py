#!/usr/bin/env python3
"""Write tests/fixtures/drafts/NAME.npy: what each kind of draft head predicts at a few places of one text.

The checkpoint is `spillway synth CONFIG --draft-head --seed 1`; draft_test.cpp has the same places.
"""

import json
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from deepseek_v4 import DeepseekV4
from engine import ROOT, spillway
from glm5 import Glm5
from oracle import SAFE_MARGIN

FIXTURES = ROOT / "tests/fixtures"
HEADS: dict[str, tuple[str, type[DeepseekV4 | Glm5]]] = {
    "glm5": ("glm5/config.json", Glm5),
    "deepseek_v32": ("deepseek_v32/config.json", Glm5),
    "deepseek_v4": ("deepseek_v4/config.json", DeepseekV4),
    "dspark": ("drafts/dspark.json", DeepseekV4),
}
FED = [1, 2, 9, 24, 45]
DEPTH, COLUMNS, TRIES = 3, 32, 300


def write_fixture(name: str, model: Path) -> None:
    """Takes the first seeded text on which no router or indexer comes close to a tie."""
    config, oracle = HEADS[name]
    spillway("synth", FIXTURES / config, model, "--draft-head", "--seed", 1)
    for seed in range(TRIES):
        tokens, network = random.Random(seed).choices(range(256), k=FED[-1] + DEPTH), oracle(model)
        drafts = np.vstack([network.drafts(tokens, fed, DEPTH) for fed in FED])
        if network.select.margin >= SAFE_MARGIN:
            (FIXTURES / f"drafts/{name}-tokens.json").write_text(json.dumps(tokens) + "\n")
            np.save(FIXTURES / f"drafts/{name}.npy", drafts[:, :COLUMNS].astype("<f4", order="C"))
            print(f"{name}: token seed {seed}, selection margin {network.select.margin:.1e}")
            return
    sys.exit(f"{name}: all {TRIES} texts have a selection margin under {SAFE_MARGIN}")


if __name__ == "__main__":
    for head in HEADS:
        with TemporaryDirectory() as scratch:
            write_fixture(head, Path(scratch) / "model")
