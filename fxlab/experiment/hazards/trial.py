"""One hazard under one remedy, inside the throwaway process."""

from __future__ import annotations

from typing import Any

from ...results.outcomes import Invalid
from ..harness.child import set_up
from . import load


def perform(
    hazard: str,
    remedy: str | bytes,
    when: str,
    device: str,
    patience: float,
    one_thread: bool,
    options: dict[str, Any],
) -> dict[str, Any]:
    chosen = set_up(remedy, when, keep_device_guard=hazard != "device-guard", device=device, **options)
    if chosen.warm == "cache":
        raise Invalid("this remedy fills Inductor's disk cache, which hazards do not use; try it with bench")
    from ..harness.stage import Stage  # it imports dynamo, which a remedy may have to precede

    stage = Stage(chosen, patience, one_thread, device)
    stage.act(lambda: load(hazard)(stage))
    if when == "after-wrap" and not chosen.applied:
        raise Invalid("this hazard wraps no function, so the patch never landed")
    return stage.outcome()
