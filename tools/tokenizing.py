"""Times `spillway tokenize` against Hugging Face's tokenizers, in CPU seconds on 1 MB and 10 MB.

    python tools/tokenizing.py PROSE_FILE MODEL_FOLDER...

Ours is the whole command, less its time on an empty text. Theirs is the call alone, without offsets;
nan means that it gave up.
"""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

PROGRAM = os.environ.get("SPILLWAY", "build/bin/spillway")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
WORD = r"|[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    r"\p{Han}+"
    + WORD % f"{UPPER}*{LOWER}+"
    + WORD % f"{UPPER}+{LOWER}*"
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

Timed = tuple[float, list[int]]


def ours(folder: Path, text: str) -> Timed:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run([PROGRAM, "tokenize", folder], input=text.encode(), capture_output=True, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, json.loads(done.stdout)


def theirs(tokenizer: Any, text: str) -> Timed:
    before = time.process_time()
    try:
        encoding = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0]
    except BaseException as error:  # a panic is no Exception
        if "retry-limit" not in str(error):
            raise
        return float("nan"), []
    return time.process_time() - before, encoding.ids


def best(run: Callable[[Any, str], Timed], tokenizer: Any, text: str, tries: int) -> Timed:
    return min(run(tokenizer, text) for _ in range(tries))


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    units = {"prose": Path(sys.argv[1]).read_text(encoding="utf-8"), "one letter": "a", "spaces": " "}
    print("model | text | ours, 1 MB | 10 MB | ratio | theirs, 1 MB | 10 MB | same ids")
    for folder in map(Path, sys.argv[2:]):
        if (ranks := folder / "tiktoken.model").exists():
            peer = TikTokenConverter(str(ranks), KIMI_PATTERN).converted()
        else:
            peer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        loading = best(ours, folder, "", 9)[0]
        for name, unit in units.items():
            large = (unit * (10**7 // len(unit) + 1))[: 10**7]
            mine = [best(ours, folder, large[: 10**6], 9), best(ours, folder, large, 3)]
            other = [best(theirs, peer, large[: 10**6], 3), theirs(peer, large)]
            short, long = (seconds - loading for seconds, _ in mine)
            figures = [f"{x:.2f}" for x in (short, long, long / short, other[0][0], other[1][0])]
            same = [a[1] == b[1] for a, b in zip(mine, other, strict=True)]
            print(folder.name, name, *figures, same, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
