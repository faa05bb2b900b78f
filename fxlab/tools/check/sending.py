"""The part of a check's result that may be sent to others.

Arguments, output, messages, source and the names that a job chooses can hold secrets, and no pattern finds
them all. So the copy is built from the few parts that are named here, and whatever is not named stays behind.
A copy can be passed through again, since those of earlier releases still hold names.
"""

from __future__ import annotations

import builtins
import re
import shlex
from typing import Any

from ...results import Results
from ..triage.signatures import signature_of
from ..watch.accepting import place
from .explanations import EXPLANATIONS, LEFT_OUT
from .shapes import Finding, Run

FINDING_KEYS = "run kind times is_unexplained generator hazards line_is culprit_had_finished accepted"
PLACE_KEYS = "line culprit_line other_line submitted_at culprit_submitted_at"
THREAD_KEYS = "thread culprit other"
NOT_THE_JOBS_NAMES = ("MainThread", "the job", "a thread", None)
TORCHS_ERRORS = "OutOfMemoryError CheckpointError Unsupported BackendCompilerFailed InternalTorchDynamoError"
# The first script among the job's words, or else the module that it runs, or else its program.
PROGRAM_PATTERNS = (
    r"(?m)(?:^|/)([\w.+@ -]+\.(?:py|sh))$",
    r"^(?:.*\n)?-m\n(?:.*\.)?(.*)",
    r"([^/\n]*)/*(?:\n|$)",
)


class ThreadNumbers(dict[str | None, str | None]):
    """For each thread's name, what a page calls that thread."""

    def __missing__(self, name: str | None) -> str | None:
        return name if name in NOT_THE_JOBS_NAMES else self.setdefault(name, f"thread {len(self) + 1}")


def for_sending(found: Results, numbers: ThreadNumbers | None = None) -> Results:
    """Return the check `found` without anything that the job named or printed, but for its files' names.

    Pass empty `numbers` to learn which thread got which number.
    """
    result, numbers = found[0], ThreadNumbers() if numbers is None else numbers
    findings, errors = result.findings, result.get("errors", [])
    in_our_words = {each["what"]: _what(each) for each in findings + errors}
    copy = {
        "job": _program(result.job),
        **_only(result, "torch verdict summary advice seconds accepted"),
        "detail": result.get("summary", ""),
        "findings": [_finding(each, numbers) for each in findings],
        "errors": [_finding(each, numbers) for each in errors],
        "runs": {name: _run(run, in_our_words, numbers) for name, run in result.runs.items()},
        "left_out": LEFT_OUT,
    }
    header = {"kind": "check", **_only(found.header, "created guard")}
    return Results([copy], environment=found.environment, header=header, recorded=found.recorded)


def _only(source: dict[str, Any], keys: str) -> dict[str, Any]:
    return {key: source[key] for key in keys.split() if key in source}


def _program(job: str) -> str:
    words = "\n".join(shlex.split(re.sub("^fxlab exec --watch( --no-guard)?", "", job)))
    return next(shlex.quote(found[1]) for pattern in PROGRAM_PATTERNS if (found := re.search(pattern, words)))


def _finding(found: Finding, numbers: ThreadNumbers) -> Finding:
    return {
        **_only(found, FINDING_KEYS),
        **{key: place(line) for key, line in _only(found, PLACE_KEYS).items()},
        **{key: numbers[name] for key, name in _only(found, THREAD_KEYS).items()},
        "times_by_thread": {numbers[name]: n for name, n in found.get("times_by_thread", {}).items()},
        "what": _what(found),
        "error": _error(found),
        "culprit_was_in": _span(found.get("culprit_was_in") or ""),
    }


def _what(found: Finding) -> str:
    if error := _error(found):
        return f"raised {error}"
    return EXPLANATIONS[found["kind"]].when_sent or found["what"]


def _error(found: Finding) -> str:
    """The type, if it is Python's or torch's; and of a known race, the words that make it known."""
    name = (error := found.get("error", "")).partition(":")[0]
    if not (hasattr(builtins, name) or name in TORCHS_ERRORS.split()):
        return ""
    known = found["kind"] == "race-error" and signature_of(error)
    words = known and re.search(known.message, error)
    return f"{name}: {words[0].removeprefix(name).lstrip(': ')}" if words else name


def _span(what: str) -> str:
    """From "compile forward (model.py:7)", the name goes."""
    return " ".join([what.partition(" ")[0], *re.findall(r"\([^()<>]+\.py:\d+\)", what)[:1]])


def _run(run: Run, in_our_words: dict[str, str], numbers: ThreadNumbers) -> Run:
    timeline = []
    for event in run["timeline"]:
        if event["kind"] == "error":
            what = in_our_words.get(event["what"], "failed")
        else:  # a mark is in the watcher's own words
            what = event["what"] if event["kind"] == "mark" else _span(event["what"])
        kept = _only(event, "t kind flag ends_thread")
        timeline.append({**kept, "thread": numbers[event["thread"]], "what": what})
    guards = [
        {**guard, "package": "fxlab.guard" if guard["package"] == "fxlab.guard" else "a copy of the guard"}
        for guard in run.get("guards", [])
    ]
    ending = run.get("ending", "it failed" if run.get("failure") else "")
    return {
        "guards": guards,
        "timeline": timeline,
        "tracebacks": {},
        "ending": ending,
        "stood_at": list(map(place, run.get("stood_at", []))),
    }
