"""Find shared state without knowing its name: compare torch's globals before, during and after."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ..hazards.compiling import step
from ..rig import gates
from ..rig.child import set_up
from ..rig.stage import Stage

ABSENT = object()


def snapshot() -> dict[str, object]:
    """Every attribute of every module and class under `torch`, as this thread sees it."""
    return {
        f"{prefix}.{name}": value for prefix, space in _namespaces() for name, value in list(space.items())
    }


def _namespaces() -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch" and isinstance(module, ModuleType):
            yield name, vars(module)
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and vars(value).get("__module__") == name:
                    yield f"{name}.{value.__qualname__}", vars(value)


def _describe(value: object) -> str:
    if value is None or isinstance(value, (bool, int)):
        return repr(value)
    if code := getattr(value, "__code__", None):
        return f"function {code.co_name}"
    return f"a {type(value).__name__}"


def perform(activity: str) -> dict[str, Any]:
    """`activity` is "compile" or "trace". A bystander takes the snapshot while it is parked."""
    stage = Stage(set_up(), patience=30)
    fast = stage.compile(step, dynamic=False)

    def act(length: int) -> None:
        fast(torch.ones(length)) if activity == "compile" else torch.fx.symbolic_trace(step)

    def holder() -> None:
        gates.in_next_trace(lambda: stage.park("in Tracer.trace"))
        act(3)

    act(2)  # what the first one sets up for good is not what we are looking for
    before, during = snapshot(), {}
    stage.overlap(holder, lambda: during.update(snapshot()))
    after = snapshot()
    changed = [
        {
            "name": name,
            "before": _describe(old),
            "during": _describe(during[name]),
            "restored": after.get(name, ABSENT) is old,
        }
        for name, old in before.items()
        if during.get(name, old) is not old
    ]
    return {**stage.outcome(), "attributes": len(before), "changed": changed}
