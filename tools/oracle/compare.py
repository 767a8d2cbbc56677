#!/usr/bin/env python3
"""Compare spillway's logits on a paragraph with the oracle's; fail if --exact is off by over 2e-4."""

import argparse
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from checkpoint import Array
from engine import spillway
from oracle import SAFE_MARGIN, expect

EXACT_LIMIT = 2e-4
PARAGRAPH = (
    "A dam holds back a river until the rain brings more than the reservoir can store. The surplus then "
    "leaves by the spillway, a wide concrete channel that carries it past the wall and slows it before it "
    "reaches the valley. In the wet spring of 1987 the keeper opened all three gates, counted 412 cubic "
    'metres a second, and wrote in her log: "Level steady, no damage below the bridge." Engineers size '
    "such a channel for the worst flood they expect in ten thousand years, because water that runs over an "
    "earth bank can cut through it in hours. Why not simply build the wall higher? It would cost more, "
    "drown the village upstream, and still be too low one day."
)


def engine_logits(model: Path, tokens: list[int], flags: list[str]) -> Array:
    with TemporaryDirectory() as scratch:
        ids, out = Path(scratch) / "tokens.json", Path(scratch) / "logits.npy"
        ids.write_text(json.dumps(tokens))
        spillway("logits", model, "--tokens", ids, "--out", out, *flags)
        return np.asarray(np.load(out), np.float64)


def report(label: str, got: Array, want: Array) -> float:
    """Prints the relative L2 error by position, and returns the worst."""
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    agreed = (got.argmax(1) == want.argmax(1)).sum()
    print(
        f"{label:8} relative L2 worst {errors.max():.1e} (position {errors.argmax()}), "
        f"median {np.median(errors):.1e}; top-1 agrees at {agreed} of {len(want)}"
    )
    return float(errors.max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, usage="%(prog)s MODEL [-- FLAGS]")
    parser.add_argument("model", type=Path, metavar="MODEL", help="a checkpoint folder")
    parser.add_argument("flags", nargs="*", metavar="FLAGS", help="passed to `spillway logits`")
    args = parser.parse_args()

    line = json.dumps({"text": PARAGRAPH}) + "\n"
    tokens = json.loads(spillway("tokenize", args.model, "--jsonl", stdin=line))["ids"]
    exact = engine_logits(args.model, tokens, ["--exact", *args.flags])
    default = engine_logits(args.model, tokens, args.flags)
    expected = expect(args.model, tokens)
    worst = report("--exact", exact, expected.logits)
    report("default", default, expected.logits)
    if not worst <= EXACT_LIMIT:  # NaN fails too
        if expected.margin < SAFE_MARGIN:
            print(f"a selection's margin is only {expected.margin:.1e}, which float32 may have flipped")
        sys.exit(f"--exact is off by more than {EXACT_LIMIT:.0e}")


if __name__ == "__main__":
    main()
