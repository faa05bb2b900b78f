"""One hazard under one remedy, inside the throwaway process."""

from __future__ import annotations

from typing import Any

from .. import hazards, remedies
from .verdicts import Invalid


def perform(
    hazard: str,
    remedy: str | bytes,
    when: str,
    patience: float,
    one_thread: bool,
    hazard_options: dict[str, Any],
    remedy_options: dict[str, Any],
) -> dict[str, Any]:
    chosen = remedies.load(remedy, when, remedy_options)
    if chosen.warm == "cache":
        raise Invalid("this remedy fills Inductor's disk cache, which hazards do not use; try it with bench")
    chosen.before_import()
    import torch._dynamo  # noqa: F401

    from .stage import Stage

    if hazard != "device-guard":
        keep_device_guard_alive()
    chosen.after_import()
    stage = Stage(chosen, patience, one_thread)
    try:
        chosen.enter_thread()
        hazards.load(hazard)(stage, **hazard_options)
    except Exception as error:
        stage.fail(error)
    if when == "after-wrap" and not chosen.applied:
        raise Invalid("this hazard wraps no function, so the patch never landed")
    return stage.verdict()


def keep_device_guard_alive() -> None:
    """Without this, the device-guard hazard would strike every experiment whose first thread exits."""
    import torch

    getattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)()
