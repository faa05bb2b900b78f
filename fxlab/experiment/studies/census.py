"""Find shared state without knowing its name: stop an activity many times, and look from another thread."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ...errors import require_choice
from ...results.outcomes import Invalid
from ..dflash.process_setup import configure_process
from ..harness import gates
from ..harness.child import set_up
from . import ACTIVITIES, shared_state

WAIT_SECONDS = 120
Action = Callable[[], object]

_other_thread = ThreadPoolExecutor(1)


def elsewhere(function: Callable[[], Any]) -> Any:
    return _other_thread.submit(function).result(WAIT_SECONDS)


def _prepare(activity: str) -> Action:
    """Return the `activity`, ready to run on a new model."""
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), torch.ones(2, 4)
    if activity == "trace":
        return lambda: (torch.fx.symbolic_trace(model), make_fx(model)(x))
    if activity == "export":
        return lambda: torch.export.export(model, (x,))
    torch._dynamo.reset()
    fast = torch.compile(lambda x: model(x).sum(), dynamic=False, options={"fx_graph_cache": False})
    return fast(x).backward if activity == "backward" else lambda: fast(x)


def perform(activity: str, every: int = 25) -> dict[str, Any]:
    """Stop at one in `every` of the functions that the activity enters, each the first time."""
    set_up()
    require_choice("activity", activity, ACTIVITIES)
    configure_process()
    _prepare(activity)()  # what the first one sets up for good is not what we are looking for
    act = _prepare(activity)
    baseline = elsewhere(shared_state.Baseline)
    entered: set[object] = set()
    seen: dict[str, dict[str, Any]] = {}

    def look() -> None:
        for name, (old, new) in baseline.changes().items():
            values = {"before": shared_state.describe(old), "during": shared_state.describe(new)}
            seen.setdefault(name, {"name": name, **values, "stops": 0})["stops"] += 1

    def stop_in_new_functions(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code not in entered and _is_torchs(frame):
            entered.add(frame.f_code)
            if len(entered) % every == 0:
                elsewhere(look)

    with gates.listening(stop_in_new_functions):
        act()
    if len(entered) < every:
        raise Invalid(f"the {activity} was never stopped")
    lasting = elsewhere(baseline.changes)
    elsewhere(look)
    changed = [{**change, "restored": name not in lasting} for name, change in sorted(seen.items())]
    return {
        "stops": len(entered) // every,
        "changed": changed,
        "written_back": _written_back(_prepare(activity)),
    }


def _written_back(act: Action) -> list[str]:
    """Just before the activity calls a setter, another thread changes that setting. Does its change last?"""
    settings, lost, theirs = elsewhere(shared_state.settings), set(), {}

    def around_setters(_: FrameType, event: str, function: Any) -> None:
        name = getattr(function, "__name__", "") if event.startswith("c_") else ""
        setting = settings.get(key := shared_state.key(name))
        if "set" not in name[:4] or setting is None or setting.change is None:
            return
        if event == "c_call":
            if key not in theirs:  # a mode may pass the call on
                theirs[key] = elsewhere(lambda: (setting.change(), setting.get()))[1]
        elif key not in theirs:
            return
        elif elsewhere(setting.get) != theirs.pop(key):
            lost.add(f"C++ {key}")
        else:
            elsewhere(setting.change)  # it was that thread's own, and goes back

    with gates.listening(around_setters):
        act()
    return sorted(lost)


def _is_torchs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch")
