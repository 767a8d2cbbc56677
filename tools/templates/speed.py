#!/usr/bin/env python3
"""Time the rendering of long agent conversations with 80 tools, in CPU milliseconds.

The figure is that of `spillway tokenize --chat` for one request: reading its JSON, rendering, encoding and
printing the ids, less the time that the command takes to start.
"""

import argparse
import json
import os
import random
import resource
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.get("SPILLWAY", str(ROOT / "build/bin/spillway"))
WORDS = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split()
TOOLS = 80


def request(count: int, words_each: int) -> str:
    choose = random.Random(1)

    def text(words: int = words_each) -> str:
        start = choose.randrange(len(WORDS) - words)
        return " ".join(WORDS[start : start + words])

    def tool(number: int) -> dict[str, Any]:
        properties = {name: {"type": "string", "description": text(8)} for name in ("path", "text", "mode")}
        schema = {"type": "object", "properties": properties, "required": ["path"]}
        function = {"name": f"tool_{number}", "description": text(20), "parameters": schema}
        return {"type": "function", "function": function}

    messages: list[dict[str, Any]] = [{"role": "system", "content": text()}]
    while len(messages) < count:
        name = f"call{len(messages)}"
        function = {"name": "tool_1", "arguments": json.dumps({"path": "a/b.c", "text": text(8)})}
        call = {"id": name, "type": "function", "function": function}
        messages += [
            {"role": "user", "content": text()},
            {"role": "assistant", "reasoning_content": text(), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": name, "content": text()},
            {"role": "assistant", "content": text()},
        ]
    return json.dumps({"messages": messages[:count], "tools": [tool(n) for n in range(TOOLS)]}) + "\n"


def run(folder: Path, lines: str) -> tuple[float, bytes]:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [PROGRAM, "tokenize", str(folder), "--chat"]
    done = subprocess.run(command, input=lines.encode(), capture_output=True, check=True)
    return 1000 * (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before), done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--words", type=int, default=30, help="in each message")
    args = parser.parse_args()
    print("model | tokens of 1,000 messages | 1,000 | 10,000 | ratio")
    for folder in args.folders:
        starting = min(run(folder, "")[0] for _ in range(3))
        short, output = min(run(folder, request(1000, args.words) * 10) for _ in range(3))
        long = min(run(folder, request(10_000, args.words))[0] for _ in range(3))
        short, long = (short - starting) / 10, long - starting
        tokens = len(json.loads(output.splitlines()[0])["ids"])
        print(f"{folder.name} | {tokens} | {short:.1f} | {long:.0f} | {long / short:.1f}", flush=True)


if __name__ == "__main__":
    main()
