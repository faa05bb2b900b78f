"""What the watcher prints."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Sequence
from traceback import FrameSummary
from typing import Any

from ...results.privacy import without_escape_codes
from ...results.timeline import Event
from .call_sites import TORCH

Failure = dict[str, Any]  # as docs/commands.md describes it

EVENTS_SHOWN = 16
NO_TORCH = "torch was never imported here, so nothing was guarded or watched"


def say(text: str) -> None:
    """One write, so that other threads cannot tear it. The mark keeps triage from reading it as a failure."""
    sys.stderr.write("".join(f"fxlab watch: {line}\n" for line in without_escape_codes(text).splitlines()))


def headline(failure: Failure, alone: bool = False) -> str:
    happened = f"{failure['thread']} {failure['what'].rstrip('.')}"
    culprit, activity = failure.get("culprit"), failure.get("culprit_was_in")
    if failure.get("other"):
        return f"{happened}. The other thread was {failure['other']}."
    if alone or (not culprit and failure["kind"] != "error"):
        return f"{happened}."
    if not culprit:
        return f"{happened}. No other thread was compiling or tracing at the time."
    if failure.get("culprit_had_finished"):
        return f"{happened}. Just before, {culprit} had finished: {activity}."
    return f"{happened}. At that moment {culprit} was in: {activity}."


def failure(found: Failure, stack: Sequence[FrameSummary], events: Iterable[Event]) -> str:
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
        for event in list(events)[-EVENTS_SHOWN:]
    ]
    return "\n".join(lines)
