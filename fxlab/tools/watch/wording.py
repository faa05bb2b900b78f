"""What the watcher and `fxlab check` print."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import re
import sys
from collections.abc import Iterator, Sequence
from traceback import FrameSummary
from typing import Any

from ...paths import PACKAGE
from .explanations import EXPLANATIONS, METHOD, Explanation

EVENTS_SHOWN = 16
TORCH = f"{os.sep}torch{os.sep}"
NO_TORCH = "torch was never imported here, so nothing was guarded or watched"
LIBRARY = re.compile(r"^<|/(site|dist)-packages/|/lib/python3\.\d+/")
# By name, because the package is also reached through links.
OURS = tuple(f"/fxlab/{path.name}" for path in PACKAGE.iterdir() if path.name != "data")


def say(text: str) -> None:
    """One write, so that other threads cannot tear it. The mark keeps triage from reading it as a failure."""
    sys.stderr.write("".join(f"fxlab watch: {line}\n" for line in text.splitlines()))


def users_line(stack: Sequence[FrameSummary]) -> str | None:
    """The innermost line outside libraries; or else, outside torch and Python's own."""
    stack = [frame for frame in stack if not _is_fxlabs(frame.filename)]
    own = [frame for frame in stack if not LIBRARY.search(frame.filename)]
    installed = [frame for frame in stack if "-packages/" in frame.filename and TORCH not in frame.filename]
    for frame in (own or installed)[-1:]:
        folder, name = os.path.split(frame.filename)
        code = linecache.getline(frame.filename, frame.lineno or 0).strip()
        return f"{name if folder == os.getcwd() else frame.filename}:{frame.lineno}: {code}"
    return None


@functools.cache
def _is_fxlabs(path: str) -> bool:
    is_in_a_copy_of_the_guard = os.path.exists(os.path.join(os.path.dirname(path), "turn_lock.py"))
    return is_in_a_copy_of_the_guard or any(part in path for part in OURS)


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
    if failure.get("culprit_had_finished"):
        return f"{happened}. Just before, {culprit} had finished: {activity}."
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
    threads = ", ".join(f"{count} on {name}" for name, count in found.get("times_by_thread", {}).items())
    times = f" ({found['times']} times: {threads})".replace(": )", ")") if found["times"] > 1 else ""
    places = []
    for name, prefix in (("thread", ""), ("culprit", "culprit_"), ("other", "other_")):
        line, submitted = found.get(f"{prefix}line"), found.get(f"{prefix}submitted_at")
        verb = found.get(f"{prefix}line_is", "was")
        places += [f"{found[name]} {verb} at {line}"] if line and line != submitted else []
        places += [f"{found[name]} was running a task submitted at {submitted}"] if submitted else []
    return headline(found, alone=found.get("is_unexplained", False)) + times, places


def by_kind(result: dict[str, Any]) -> Iterator[tuple[Explanation, list[dict[str, Any]]]]:
    """A check's findings, and then the job's other errors, each kind with its explanation."""
    everything = [*result["findings"], *result.get("errors", [])]
    for kind in dict.fromkeys(found["kind"] for found in everything):
        yield EXPLANATIONS[kind], [found for found in everything if found["kind"] == kind]


def own_guard(result: dict[str, Any]) -> str:
    """Which guard the job installed for itself, if a run could tell."""
    if "as-is" not in result["runs"]:
        return ""
    sentences = [
        f"The job installed `{guard['package']}`. Options: {', '.join(guard['options']) or 'none'}. "
        f"Patches applied: {', '.join(guard['patches']) or 'none'}. "
        f"Patches missing: {', '.join(guard['missing']) or 'none'}."
        for guard in result["runs"]["as-is"]["guards"]
    ]
    return " ".join(sentences) or "The job installed no guard."


def checked(result: dict[str, Any]) -> str:
    lines = [f"{result['verdict']}: {result['detail']}", *filter(None, [own_guard(result)])]
    for explanation, found_together in by_kind(result):
        lines += ["", f"{explanation.title}. {explanation.cost}"]
        for found in found_together:
            what, places = finding(found)
            lines += [f"  In the {found['run']} run, {what}", *(f"    {place}" for place in places)]
    for name, run in result["runs"].items():
        if stacks := run["tracebacks"].get("every thread"):
            lines += ["", f"Every thread's stack, in the {name} run:", stacks]
    for name, run in [pair for pair in result["runs"].items() if pair[1].get("failure")][-1:]:
        output = [line for line in run["printed"].splitlines() if not line.startswith("fxlab watch:")]
        lines += ["", f"The {name} run failed. The end of its output:", *output[-15:]]
    return "\n".join([*lines, "", *(f"Next: {step}" for step in result["advice"]), "", METHOD])
