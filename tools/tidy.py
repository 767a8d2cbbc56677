#!/usr/bin/env python3
"""Runs clang-tidy on many files at a time: tools/tidy.py FILE... -- COMPILER_FLAG...

Most of clang-tidy's time goes to the libraries' headers, so files whose private names do not clash are
checked as one translation unit. One that does not compile as such is halved.
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BATCH_FILES = 16
# What a line that is not indented declares: a type, an alias, a function or a variable.
DECLARED = re.compile(
    r"^(?:(?:struct|enum class|enum|using|#define) (\w+)|(?!TEST_|//)\w[^(=\n]*? \**(\w+)(?:\(|\[| =|;))",
    re.M,
)


def declared_names(path: str) -> set[str]:
    text = Path(path).read_text()
    return {name or other for name, other in DECLARED.findall(text)} | set(
        re.findall(r"\b(k[A-Z]\w+) =", text)
    )


def make_batches(paths: list[str]) -> list[list[str]]:
    batches: list[tuple[list[str], set[str]]] = []
    for path in paths:
        names, top = declared_names(path), path.split("/")[0]
        for files, taken in batches:
            if len(files) < BATCH_FILES and files[0].startswith(top + "/") and names.isdisjoint(taken):
                files.append(path)
                taken.update(names)
                break
        else:
            batches.append(([path], names))
    return [files for files, _ in batches]


def findings(files: list[str], flags: list[str]) -> str:
    others = [word for path in files[1:] for word in ("-include", path)]
    command = [
        "clang-tidy",
        "--quiet",
        "--checks=-bugprone-suspicious-include",
        files[0],
        "--",
        *flags,
        *others,
    ]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if result.returncode == 0:
        return ""
    if len(files) == 1 or "clang-diagnostic-error" not in result.stdout:
        return result.stdout or f"clang-tidy failed on {files[0]}\n"
    print("checked apart:", next(line for line in result.stdout.splitlines() if "diagnostic-error" in line))
    half = len(files) // 2
    return findings(files[:half], flags) + findings(files[half:], flags)


def main() -> None:
    split = sys.argv.index("--")
    batches, flags = make_batches(sys.argv[1:split]), sys.argv[split + 1 :]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        report = "".join(workers.map(lambda files: findings(files, flags), batches))
    print(report, end="")
    sys.exit(bool(report))


if __name__ == "__main__":
    main()
