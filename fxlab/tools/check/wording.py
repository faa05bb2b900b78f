"""What the watcher and `fxlab check` print."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import sys
from collections.abc import Iterator, Sequence
from traceback import FrameSummary
from typing import Any

from .explanations import EXPLANATIONS, GET_FXLAB, METHOD, Explanation

EVENTS_SHOWN = 16
TORCH = f"{os.sep}torch{os.sep}"
NO_TORCH = "torch was never imported here, so nothing was guarded or watched"
LIBRARY = re.compile(r"^<|/(site|dist)-packages/|/lib/python3\.\d+/|/fxlab/(tools|guard|cli|__main__)")


def say(text: str) -> None:
    """One write, so that other threads cannot tear it. The mark keeps triage from reading it as a failure."""
    sys.stderr.write("".join(f"fxlab watch: {line}\n" for line in text.splitlines()))


def users_line(stack: Sequence[FrameSummary]) -> str | None:
    """The innermost line outside libraries; or else, outside torch and Python's own."""
    own = [frame for frame in stack if not LIBRARY.search(frame.filename)]
    installed = [
        f for f in stack if "-packages/" in f.filename and not re.search("/(torch|fxlab)/", f.filename)
    ]
    for frame in (own or installed)[-1:]:
        code = linecache.getline(frame.filename, frame.lineno or 0).strip()
        return f"{frame.filename.removeprefix(os.getcwd() + os.sep)}:{frame.lineno}: {code}"
    return None


def dumped_stacks(text: str) -> Iterator[list[FrameSummary]]:
    for dump in text.split("(most recent call first)")[1:]:
        frames = re.findall(r'File "(.*)", line (\d+) in (.*)', dump)
        yield [FrameSummary(path, int(line), function) for path, line, function in reversed(frames)]


def headline(failure: dict[str, Any], alone: bool = False) -> str:
    happened = f"{failure['thread']} {failure['what'].rstrip('.')}"
    culprit, activity = failure.get("culprit"), failure.get("culprit_was_in")
    if failure.get("other"):
        return f"{happened}. The other thread was {failure['other']}."
    if alone or (culprit is None and failure["kind"] != "error"):
        return f"{happened}."
    if culprit is None:
        return f"{happened}. No other thread was compiling or tracing at the time."
    return f"{happened}. At that moment {culprit} was in: {activity}."


def failure(found: dict[str, Any], stack: Sequence[FrameSummary], events: list[dict[str, Any]]) -> str:
    lines = [headline(found), *[f"  At {found['line']}"] * bool(found["line"])]
    if not found["raised"] and not stack:
        return "\n".join(lines)
    if stack:
        lines.append(f"  Stack of {found['culprit']} (most recent call last):")
    for in_torch, group in itertools.groupby(stack, lambda frame: TORCH in frame.filename):
        frames = [f'    File "{frame.filename}", line {frame.lineno}, in {frame.name}' for frame in group]
        if in_torch and len(frames) > 3:
            frames[1:-1] = [f"    ... {len(frames) - 2} more frames in torch ..."]
        lines += frames
    lines.append("  Timeline:")
    lines += [
        f"    {event['t']:9.3f} s  {event['thread']:<14} {event['kind']:<5} {event['what']}"
        for event in events[-EVENTS_SHOWN:]
    ]
    return "\n".join(lines)


def finding(found: dict[str, Any]) -> tuple[str, list[str]]:
    """What happened, and where each thread was."""
    times = f" ({found['times']} times)" * (found["times"] > 1)
    places = []
    for name, prefix in (("thread", ""), ("culprit", "culprit_"), ("other", "other_")):
        line, submitted = found.get(f"{prefix}line"), found.get(f"{prefix}submitted_at")
        places += [f"{found[name]} was at {line}"] if line and line != submitted else []
        places += [f"{found[name]} was running a task submitted at {submitted}"] if submitted else []
    return headline(found, alone=found.get("is_unexplained", False)) + times, places


def by_kind(result: dict[str, Any]) -> Iterator[tuple[Explanation, list[dict[str, Any]]]]:
    """A check's findings, and then the job's other errors, each kind with its explanation."""
    everything = [*result["findings"], *result.get("errors", [])]
    for kind in dict.fromkeys(found["kind"] for found in everything):
        yield EXPLANATIONS[kind], [found for found in everything if found["kind"] == kind]


def steps(result: dict[str, Any]) -> list[str]:
    return [GET_FXLAB] * any("fxlab.guard" in step for step in result["advice"]) + result["advice"]


def checked(result: dict[str, Any]) -> str:
    lines = [f"{result['verdict']}: {result['detail']}"]
    for explanation, found_together in by_kind(result):
        lines += ["", f"{explanation.title}. {explanation.cost}"]
        for found in found_together:
            what, places = finding(found)
            lines += [f"  In the {found['run']} run, {what}", *(f"    {place}" for place in places)]
    for name, run in result["runs"].items():
        if stacks := run["tracebacks"].get("every thread"):
            lines += ["", f"Every thread's stack, in the {name} run:", stacks]
    for name, run in [pair for pair in result["runs"].items() if pair[1]["failure"]][-1:]:
        output = [line for line in run["printed"].splitlines() if not line.startswith("fxlab watch:")]
        lines += ["", f"The {name} run failed. The end of its output:", *output[-15:]]
    return "\n".join([*lines, "", *(f"Next: {step}" for step in steps(result)), "", METHOD])
