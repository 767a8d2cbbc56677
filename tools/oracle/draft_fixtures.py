#!/usr/bin/env python3
"""Write tests/fixtures/drafts/NAME.npy: what each kind of draft head predicts at a few places of one text.

The checkpoint is `spillway synth CONFIG --draft-head --seed 1`; draft_test.cpp has the same places.
"""

import argparse
import json
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from deepseek_v4 import DeepseekV4
from deepseek_v41 import DeepseekV41
from engine import ROOT, spillway
from glm5 import Glm5
from oracle import SAFE_MARGIN
from qwen4 import Qwen4

FIXTURES = ROOT / "tests/fixtures"
HEADS: dict[str, tuple[str, type[DeepseekV4 | Glm5 | Qwen4]]] = {
    "glm5": ("glm5/config.json", Glm5),
    "deepseek_v32": ("deepseek_v32/config.json", Glm5),
    "deepseek_v4": ("deepseek_v4/config.json", DeepseekV4),
    "dspark": ("drafts/dspark.json", DeepseekV4),
    "deepseek_v41": ("deepseek_v41/config.json", DeepseekV41),
    "glm5_next": ("glm5_next/config.json", Glm5),
    "hy_v4": ("hy_v4/config.json", Glm5),
    "qwen3_5_moe": ("qwen3_5_moe/config.json", Qwen4),
    "qwen4_exp": ("qwen4_exp/config.json", Qwen4),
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=HEADS, metavar="NAME", help="default: every head")
    for head in parser.parse_args().names:
        with TemporaryDirectory() as scratch:
            write_fixture(head, Path(scratch) / "model")
