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
        text = (
            Results(result.records(), environment=environment, header=header, recorded=True)
            .to_json()
            .rstrip()
        )
    else:
        text = result.to_csv().removesuffix("\n") if output == "csv" else result.report()
    if text:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    for problem in result.problems:
        say(printable(problem), prefix="fxlab triage: ")
    return 2 if result.unread else 0
