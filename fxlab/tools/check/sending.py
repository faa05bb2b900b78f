"""The part of a check's result that may be sent to others.

Arguments, output, messages and source can hold secrets, and no pattern finds them all. So the copy is built
from the few parts that are named here, and whatever is not named stays behind.
"""

from __future__ import annotations

import os
import re
import shlex
from typing import Any

from ...results import Results
from ..triage.signatures import signature_of
from .explanations import EXPLANATIONS, LEFT_OUT

FINDING_KEYS = ["run", "kind", "thread", "times", "times_by_thread", "is_unexplained", "generator", "hazards"]
FINDING_KEYS += ["line_is", "other", "culprit", "culprit_had_finished"]


def for_sending(found: Results) -> Results:
    """Return the check `found`, without the job's arguments, output, error messages, source and folders."""
    result = found[0]
    if "left_out" in result:
        return found
    words = shlex.split(result.job.removeprefix("fxlab exec --watch"))
    copy = {
        "job": os.path.basename(next((word for word in words if not word.startswith("-")), "").rstrip("/")),
        **_only(result, "torch", "verdict", "summary", "advice", "seconds"),
        "detail": result.get("summary", ""),
        "findings": [_finding(each) for each in result.findings],
        "errors": [_finding(each) for each in result.get("errors", [])],
        "runs": {name: _run(run) for name, run in result.runs.items()},
        "left_out": LEFT_OUT,
    }
    header = {"kind": "check", **_only(found.header, "created", "guard")}
    return Results([copy], environment=found.environment, header=header, recorded=found.recorded)


def _only(source: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: source[key] for key in keys if key in source}


def _finding(found: dict[str, Any]) -> dict[str, Any]:
    copy = {**_only(found, *FINDING_KEYS), "what": _what(found)}
    for key, text in found.items():
        if key.endswith(("line", "submitted_at")) and (place := re.search(r"[^/\n]*?:\d+(?=: )", text or "")):
            copy[key] = place[0]
    if found.get("culprit_was_in"):
        copy["culprit_was_in"] = _span(found["culprit_was_in"])
    return copy


def _what(found: dict[str, Any]) -> str:
    """Of an error, only its type; and of a known race's, the words that make it known."""
    error = found.get("error", "")
    if not error:
        return EXPLANATIONS[found["kind"]].when_sent or found["what"]
    known = found["kind"] == "race-error" and signature_of(error)
    words = known and re.search(known.message, error)
    return f"raised {error.partition(':')[0]}" + (f": {words[0]}" if words else "")


def _span(what: str) -> str:
    """From "compile forward (model.py:7)", the name goes."""
    place = re.search(r"\(\S+:\d+\)", what)
    return f"{what.partition(' ')[0]} {place[0] if place else '(name left out)'}"


def _run(run: dict[str, Any]) -> dict[str, Any]:
    said = {failure["what"]: _what(failure) for failure in run["failures"]}
    timeline = []
    for event in run["timeline"]:
        if event["kind"] == "error":
            what = said.get(event["what"], "failed")
        else:  # a mark is in the watcher's own words
            what = event["what"] if event["kind"] == "mark" else _span(event["what"])
        timeline.append({**_only(event, "t", "thread", "kind", "flag", "ends_thread"), "what": what})
    guards = [
        {**guard, "package": "fxlab.guard" if guard["package"] == "fxlab.guard" else "a copy of the guard"}
        for guard in run.get("guards", [])
    ]
    return {
        "guards": guards,
        "timeline": timeline,
        "tracebacks": {},
        "failures": [_finding(failure) for failure in run["failures"]],
        "failure": "it failed" if run.get("failure") else "",
    }
