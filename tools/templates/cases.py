#!/usr/bin/env python3
"""Fill in what jinja2, as transformers sets it up, makes of each template in tests/jinja/cases.json.

A case is [template, output], and its output is null if jinja2 fails on it.
"""

import json
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template

CASES = Path(__file__).resolve().parents[2] / "tests/jinja/cases.json"


def output(template: str, variables: dict[str, Any]) -> str | None:
    try:
        return str(_compile_jinja_template(template).render(**variables))
    except Exception:
        return None


def main() -> None:
    given = json.loads(CASES.read_text(encoding="utf-8"))
    variables = given["variables"]
    lines = [json.dumps([case[0], output(case[0], variables)], ensure_ascii=False) for case in given["cases"]]
    head = f'{{"variables": {json.dumps(variables, ensure_ascii=False)}, "cases": [\n'
    CASES.write_text(head + ",\n".join(lines) + "\n]}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
