"""What the watcher prints."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from traceback import FrameSummary
from typing import Any

EVENTS_SHOWN = 16
TORCH = f"{os.sep}torch{os.sep}"


def headline(failure: dict[str, Any]) -> str:
    happened = f"{failure['thread']} {failure['what'].rstrip('.')}"
    if failure["culprit"] is None:
        return f"{happened}. No other thread was compiling or tracing at the time."
    culprit, activity = failure["culprit"], failure["culprit_was_in"]
    if failure["certain"]:
        return f"{happened}. The culprit is {culprit}, which held the flag in: {activity}."
    return f"{happened}. {culprit} held torch's shared state at the time, in: {activity}."


def failure(found: dict[str, Any], stack: Sequence[FrameSummary], events: list[dict[str, Any]]) -> str:
    lines = [headline(found)]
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


def over_limit(thread: str, function: str, limit: str) -> str:
    return (
        f"{thread}: {function} has hit {limit}. Inputs that need a new graph now run in eager mode "
        f"(or fail, under fullgraph=True). Raise torch._dynamo.config.{limit} in each thread."
    )
