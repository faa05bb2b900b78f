"""`fxlab triage`."""

import json
import platform
import shlex
import sys
from typing import Literal

from .reader import triage
from .render import printable


def run(logs: list[str], output: Literal["text", "json", "csv"] = "text") -> int:
    """Print the findings, and problems to standard error. Return 2 if any log could not be read, else 0."""
    if output not in ("text", "json", "csv"):
        raise ValueError(f"output must be text, json or csv, not {output!r}")
    result = triage(*logs)
    if output == "json":
        document = {
            "format": 1,
            "kind": "triage",
            "command": shlex.join(["fxlab", "triage", *logs, "--json"]),
            "environment": {"python": platform.python_version(), "platform": platform.platform()},
            "results": result.records(),
            "problems": result.problems,
        }
        text = json.dumps(document, indent=2)
    else:
        text = result.to_csv().removesuffix("\n") if output == "csv" else result.report()
    if text:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    for problem in result.problems:
        print(f"fxlab triage: {printable(problem)}", file=sys.stderr)
    return 2 if result.unread else 0
