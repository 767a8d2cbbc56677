#!/usr/bin/env python3
"""Write tokens.json and logits.npy beside each tests/fixtures/NAME/config.json.

The checkpoint is `spillway synth config.json --seed 1`, so run this again whenever synth's output changes.
"""

import argparse
import json
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from engine import ROOT, spillway
from oracle import SAFE_MARGIN, expect

FIXTURES = ROOT / "tests/fixtures"
SHAPE = (80, 64)  # of logits.npy: tokens, leading columns
LONG_SHAPE = (270, 32)  # for DeepSeek V4, so that two of its 128-token blocks finish
TRIES = 300


def write_fixture(fixture: Path, model: Path) -> None:
    """Takes the first seeded token list on which no router or indexer comes close to a tie."""
    spillway("synth", fixture / "config.json", model, "--seed", 1)
    config = json.loads((fixture / "config.json").read_text())
    vocabulary = range(config.get("text_config", config)["vocab_size"])
    length, columns = LONG_SHAPE if config["model_type"] == "deepseek_v4" else SHAPE
    for seed in range(TRIES):
        tokens = random.Random(seed).choices(vocabulary, k=length)
        expected = expect(model, tokens)
        if not np.isfinite(expected.logits).all():
            sys.exit(f"{fixture.name}: the oracle's logits are not finite")
        if expected.margin >= SAFE_MARGIN:
            (fixture / "tokens.json").write_text(json.dumps(tokens) + "\n")
            np.save(fixture / "logits.npy", expected.logits[:, :columns].astype("<f4", order="C"))
            print(f"{fixture.name}: token seed {seed}, selection margin {expected.margin:.1e}")
            return
    sys.exit(f"{fixture.name}: all {TRIES} token lists have a selection margin under {SAFE_MARGIN}")


def main() -> None:
    every = sorted(config.parent.name for config in FIXTURES.glob("*/config.json"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=every, metavar="NAME", help="default: every fixture")
    for name in parser.parse_args().names:
        with TemporaryDirectory() as scratch:
            write_fixture(FIXTURES / name, Path(scratch) / "model")


if __name__ == "__main__":
    main()
