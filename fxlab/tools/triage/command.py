"""`fxlab triage`."""

import platform
import shlex
import sys
from typing import Literal

from ...results import Results
from ...results.showing import say
from .reader import triage
from .result import printable


def run(logs: list[str], output: Literal["text", "json", "csv"] = "text") -> int:
    """Print the findings, and problems to standard error. Return 2 if any log could not be read, else 0."""
    result = triage(*logs)
    if output == "json":
        command = shlex.join(["fxlab", "triage", *logs, "--json"])
        header = {"kind": "triage", "command": command, "problems": result.problems}
        environment = {"python": platform.python_version(), "platform": platform.platform()}
        text = Results(result.records(), environment=environment, header=header, recorded=True).to_json()
    else:
        text = result.to_csv() if output == "csv" else result.report()
    if text:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.rstrip("\n").encode(encoding, "backslashreplace").decode(encoding), flush=True)
    for problem in result.problems:
        say(printable(problem), prefix="fxlab triage: ")
    return 2 if result.unread else 0
