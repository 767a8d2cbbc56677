#!/usr/bin/env python3
"""Holds lm-eval's log-likelihoods through the server against its own through transformers.

    tools/serve/scores.py MODEL_FOLDER

It needs tools/requirements.txt. The exit status is 1 if a score differs by more than float32 rounding.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Server

TOLERANCE = 1e-3

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a large cheese"]),
    ("Two plus three equals", ["five", "six", "23"]),
    ("Water freezes at", ["zero degrees Celsius.", "100 degrees Celsius.", "noon"]),
    ("def add(a, b):\n    return", ["a + b", "a - b", "None"]),
    ("Der Himmel über München ist", ["blau.", "grün.", "🌊"]),
    ("The quick brown fox jumps over the lazy dog. " * 30 + "The quick brown", ["fox", "dog", "lazy fox"]),
]

TASK = """
task: local
dataset_path: json
dataset_kwargs: {{data_files: {{test: {folder}/questions.jsonl}}}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: 0
metric_list: [{{metric: acc}}]
"""


def scores(folder: Path, backend: str, arguments: str) -> list[tuple[float, str]]:
    """Each choice's log-likelihood, and whether it is the greedy continuation."""
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments]
    command += ["--tasks", "local", "--include_path", str(folder), "--batch_size", "4", "--device", "cpu"]
    command += ["--log_samples", "--output_path", str(folder / backend)]
    subprocess.run(command, check=True, stdout=sys.stderr)
    (samples,) = (folder / backend).rglob("samples_*.jsonl")
    documents = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda line: line["doc_id"])
    return [(float(score), str(greedy)) for line in documents for score, greedy in line["filtered_resps"]]


def main() -> None:
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    model = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        lines = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS]
        (folder / "questions.jsonl").write_text("\n".join(lines))
        (folder / "local.yaml").write_text(TASK.format(folder=folder))
        with Server(model, folder, "--exact") as server:
            ours = scores(folder, "local-completions", f"model={model},base_url={server.url}/v1/completions")
        theirs = scores(folder, "hf", f"pretrained={model},dtype=float32")
    worst = max(abs(a[0] - b[0]) for a, b in zip(ours, theirs, strict=True))
    same_greedy = [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    print(json.dumps({"scores": len(ours), "largest_difference": worst, "same_greedy": same_greedy}))
    sys.exit(worst > TOLERANCE or not same_greedy)


if __name__ == "__main__":
    main()
