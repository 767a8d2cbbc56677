#!/usr/bin/env python3
"""Has a real agent finish a tool loop with a scripted model, and prints what the server saw.

    tools/serve/clients.py CLIENT [--fixture glm5] [--program PATH] [--broken]

It runs in a network namespace that has only loopback, with an empty HOME and a dummy key. Codex and Claude
Code must be on PATH or named by --program. The exit status is 1 unless the tool ran, the answer came, no
request was refused, and each later request reused 90% of the earlier tokens. With --broken, the model leaves
its call unfinished, and the tool must not run.
"""

import argparse
import fcntl
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from harness import Server
from scripted import SHAPES, call, scripted

ANSWER = "It is sunny in Oslo."
QUESTION = "What is the weather in Oslo?"

OPENAI_AGENTS = """
import pathlib, sys
from agents import Agent, Runner, function_tool, set_tracing_disabled

@function_tool
def weather(city: str = "") -> str:
    pathlib.Path("called").touch()
    return "Sunny."

set_tracing_disabled(True)
agent = Agent(name="forecaster", model="local", instructions="Be brief.", tools=[weather])
print(Runner.run_sync(agent, sys.argv[1]).final_output)
"""

PYDANTIC_AI = """
import pathlib, sys
from pydantic_ai import Agent

agent = Agent("openai:local", instructions="Be brief.")

@agent.tool_plain
def weather(city: str = "") -> str:
    pathlib.Path("called").touch()
    return "Sunny."

print(agent.run_sync(sys.argv[1]).output)
"""

CODEX_CONFIG = """
model = "local"
model_provider = "spillway"
model_context_window = 200000

[model_providers.spillway]
name = "spillway"
base_url = "{url}/v1"
wire_api = "responses"
"""

CALLS = {
    "openai-agents": ("weather", "city", "Oslo, Norway"),
    "pydantic-ai": ("weather", "city", "Oslo, Norway"),
    "codex": ("exec_command", "cmd", "touch called"),
    "claude": ("Bash", "command", "touch called"),
}


def client_command(client: str, program: str | None, url: str, home: Path) -> list[str]:
    if client in ("openai-agents", "pydantic-ai"):
        return [sys.executable, "-c", OPENAI_AGENTS if client == "openai-agents" else PYDANTIC_AI, QUESTION]
    program = program or shutil.which(client) or sys.exit(f"{client} is not on PATH; give --program")
    if client == "claude":
        return [program, "-p", QUESTION, "--max-turns", "4", "--allowedTools", "Bash(touch:*)"]
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=url))
    return [program, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", QUESTION]


def run_client(client: str, program: str | None, url: str, folder: Path) -> str:
    home = folder / "home"
    home.mkdir()
    environment = {"HOME": str(home), "PATH": os.defpath, "OPENAI_BASE_URL": url + "/v1"}
    environment |= {"OPENAI_API_KEY": "dummy", "ANTHROPIC_API_KEY": "dummy"}
    environment |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_MODEL": "local"}
    environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = "200000"
    command = ["timeout", "60", *client_command(client, program, url, home)]
    done = subprocess.run(command, cwd=home, env=environment, input="", capture_output=True, text=True)
    print(done.stderr[-3000:], file=sys.stderr)
    return done.stdout


def enter_namespace() -> None:
    """Starts this script again in a new network namespace, and there brings loopback up."""
    if "--inside" not in sys.argv:
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", sys.executable, *sys.argv, "--inside"])
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sh22x", b"lo", up))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("client", choices=CALLS)
    parser.add_argument("--fixture", choices=SHAPES, default="deepseek_v4")
    parser.add_argument("--program")
    parser.add_argument("--broken", action="store_true")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    enter_namespace()

    name, key, value = CALLS[options.client]
    first = "I need a tool.</think>Let me look." + call(options.fixture, name, key, value)
    if options.broken:
        first = first[: first.index(value) + len(value)]
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        model = scripted(options.fixture, folder, first, "Now I know.</think>" + ANSWER)
        with Server(model, folder, "--context", "200000", "--max-tokens", "200") as server:
            said = run_client(options.client, options.program, server.url, folder)
        log, has_run = server.log.read_text(), (folder / "home/called").exists()
    counts = re.findall(r"(\d+) tokens at .* prompt: (\d+) new at .* (\d+) cached", log)
    requests = [[int(n) for n in request] for request in counts]
    reused = [later[2] / sum(earlier) for earlier, later in pairwise(requests)]
    refused = re.findall("refused .*", log)
    seen = {"said": said.strip(), "tool_ran": has_run, "requests": requests, "reused": reused}
    print(json.dumps(seen | {"refused": refused, "ignored": re.findall("ignored in requests: (.*)", log)}))
    if options.broken:
        sys.exit(has_run or not requests)
    sys.exit(
        not (has_run and said.strip().endswith(ANSWER) and not refused and min(reused, default=0) >= 0.9)
    )


if __name__ == "__main__":
    main()
