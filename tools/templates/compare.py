#!/usr/bin/env python3
"""Hold `spillway tokenize --chat` against transformers' jinja2, on seeded conversations over any templates.

llama.cpp's models/templates has dozens. A conversation counts as `fitted` if the prompts differ because
jinja2's fails, or loses a message, a call or the tools, which spillway makes up for.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.get("SPILLWAY", str(ROOT / "build/bin/spillway"))
SPECIAL_TOKENS = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
PIECES = [
    "Hi",
    " ",
    "\n",
    "\n\n",
    "é汉😀",
    '"',
    "'",
    "\\",
    "<b>&",
    "{{ x }}",
    "<|im_end|>",
    "\t",
    "1.0",
    "\u3000",
]
VALUES: list[Any] = [1, -2.5, 1e-7, True, None, "a b", "", [1, "é"], {"k": [None, {}]}, []]
SCHEMAS = [
    {"type": "string", "description": 'A "text".'},
    {"type": "integer", "description": "A count.", "minimum": 0, "default": 1},
    {"type": "string", "enum": ["a", "é"], "description": ""},
    {"type": "array", "items": {"type": "number"}, "description": "A list."},
    {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "description": "More."},
    {"anyOf": [{"type": "string"}, {"type": "null"}]},
]

Json = dict[str, Any]


class Writer:
    """Makes one conversation. Each part of it has a word of its own, by which it is found in a prompt."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.words: list[str] = []

    def word(self) -> str:
        self.words.append(f"w{len(self.words)}x")
        return self.words[-1]

    def text(self) -> str:
        before, after = ("".join(self.random.choices(PIECES, k=self.random.randrange(4))) for _ in range(2))
        return before + self.word() + after

    def tool(self) -> Json:
        properties = {f"p{i}": schema for i, schema in enumerate(self.random.sample(SCHEMAS, 3))}
        parameters = {"type": "object", "properties": properties, "required": ["p0"]}
        function = {"name": f"f{len(self.words)}", "description": f"{self.word()} é.\nWell."}
        return {"type": "function", "function": function | {"parameters": parameters}}

    def tool_step(self, tools: list[Json]) -> list[Json]:
        calls, results = [], []
        for _ in range(self.random.choice([1, 1, 2])):
            call_id = f"call{len(self.words):05}"
            arguments = {"p0": self.text(), "p1": self.random.choice(VALUES)}
            function = {"name": self.random.choice(tools)["function"]["name"], "arguments": arguments}
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append({"role": "tool", "content": self.text(), "tool_call_id": call_id})
        return [self.answer("") | {"tool_calls": calls}, *results]

    def answer(self, content: str) -> Json:
        reasoning = self.random.choice(["", "Hm.", "\n So é. \n"])
        return {"role": "assistant", "content": content} | (
            {"reasoning_content": reasoning, "thinking": reasoning} if reasoning else {}
        )

    def request(self) -> Json:
        chance = self.random.random
        tools = [self.tool() for _ in range(self.random.choice([0, 0, 1, 3]))]
        messages = [{"role": "system", "content": self.text()}] if chance() < 0.5 else []
        for turns_left in reversed(range(self.random.randint(1, 3))):
            messages.append({"role": "user", "content": self.text()})
            while tools and chance() < 0.4:
                messages += self.tool_step(tools)
            if turns_left:
                messages.append(self.answer(self.text()))
        thinking = chance() < 0.7
        request = {"messages": messages, "tools": tools or None, "add_generation_prompt": chance() < 0.9}
        return request | {"enable_thinking": thinking, "thinking": thinking}


def theirs(source: str, request: Json) -> str | None:
    try:
        return str(_compile_jinja_template(source).render(documents=None, **SPECIAL_TOKENS, **request))
    except Exception:
        return None


def ours(folder: Path, requests: list[Json]) -> list[str | None]:
    """The command ends at a line that fails, and is started again after it."""
    prompts: list[str | None] = []
    while len(prompts) < len(requests):
        lines = "".join(json.dumps(request) + "\n" for request in requests[len(prompts) :])
        command = [PROGRAM, "tokenize", str(folder), "--chat"]
        done = subprocess.run(command, input=lines.encode(), capture_output=True, check=False)
        if done.returncode not in (0, 1):
            sys.exit(f"spillway ended with status {done.returncode}")
        prompts += [json.loads(line)["text"] for line in done.stdout.splitlines()]
        prompts += [None] * done.returncode
    return prompts


def verdict(mine: str | None, other: str | None, words: list[str]) -> str:
    if mine == other:
        return "both fail" if mine is None else "same"
    is_whole = other is not None and all(word in other for word in words)
    return "DIFFERENT" if is_whole or mine is None else "fitted"


def compare(template: Path, folder: Path, count: int) -> Counter[str]:
    source = template.read_text(encoding="utf-8")
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    writers = [Writer(seed) for seed in range(count)]
    requests = [writer.request() for writer in writers]
    counts: Counter[str] = Counter()
    for seed, mine in enumerate(ours(folder, requests)):
        other = theirs(source, requests[seed])
        found = verdict(mine, other, writers[seed].words)
        if found == "DIFFERENT" and not counts[found]:
            pairs = enumerate(zip(mine or "", other or "", strict=False))
            start = max(next((at for at, (a, b) in pairs if a != b), 0) - 40, 0)
            print(f"  seed {seed}:", *(text and repr(text[start : start + 120]) for text in (mine, other)))
        counts[found] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="+", type=Path, metavar="TEMPLATE")
    parser.add_argument("--conversations", type=int, default=50, help="for each template")
    args = parser.parse_args()
    total: Counter[str] = Counter()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        shape = ROOT / "tests/fixtures/llama/config.json"
        subprocess.run([PROGRAM, "synth", str(shape), str(folder)], capture_output=True, check=True)
        (folder / "tokenizer_config.json").write_text(json.dumps(SPECIAL_TOKENS))
        for template in args.templates:
            counts = compare(template, folder, args.conversations)
            print(template.name, dict(counts), flush=True)
            total += counts
    print("in all", dict(total))
    sys.exit(1 if total["DIFFERENT"] else 0)


if __name__ == "__main__":
    main()
