"""Runs the spillway binary: build/bin/spillway, or the one that $SPILLWAY names."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def spillway(*arguments: object, stdin: str = "") -> str:
    """Its standard output. A failure ends this program too."""
    command = [str(word) for word in (os.environ.get("SPILLWAY", ROOT / "build/bin/spillway"), *arguments)]
    try:
        return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout
    except FileNotFoundError:
        sys.exit(f"{command[0]} is missing; run make")
    except subprocess.CalledProcessError as error:
        sys.exit(f"{' '.join(command)} failed with status {error.returncode}")
