"""A compile leaves another thread's change to the default dtype, or to a like setting, as it is.

Torch: a compile saves the default dtype, determinism and matmul precision, and writes them back at its end.
Fails: a loader sets bfloat16, a compile begins, the loader restores float32, the compile writes bfloat16.
Change: the setters tell any compile on another thread what they changed. That compile leaves the setting
    alone, and traces again, since a graph traced while a setting moved fits neither value.
Assumes: settings are changed through the SETTERS. A direct call into torch._C is not seen.
"""

import functools
from typing import Any

import torch
from torch._dynamo import convert_frame

from ..editing.edits import Edits
from ..editing.errors import CannotApply
from ..editing.templates import inside
from ..services import retracing
from ..services.compiles import Compile
from ..services.waits import Holding, TimedLock

# How torch's releases write each setting back.
WRITE_BACKS = {
    "torch.set_default_dtype": "dtype",
    "torch.use_deterministic_algorithms": "deterministic",
    "torch._C._set_deterministic_algorithms": "deterministic",
    "torch._C._set_fp32_precision_setter": "precision",
    "torch.backends._set_fp32_precision_state": "precision",
}
SETTERS = (
    (torch, "set_default_dtype"),
    (torch, "set_default_tensor_type"),
    (torch, "use_deterministic_algorithms"),
    (torch, "set_deterministic_debug_mode"),
    (torch, "set_float32_matmul_precision"),
    (torch.backends.m, "ContextProp.__set__"),  # torch.backends is a wrapper around this module
    (torch.backends.cuda, "cuBLASModule.__setattr__"),
)

# Without it, a setter could run between a compile's check that none has, and its write.
_writing = TimedLock("another thread's change to a setting", seconds=5)


def apply(edits: Edits) -> None:
    names = convert_frame.preserve_global_state(int).__code__.co_names
    used = {setter: name for setter, name in WRITE_BACKS.items() if setter.rpartition(".")[2] in names}
    if set(used.values()) != set(WRITE_BACKS.values()):
        raise CannotApply("preserve_global_state writes its settings back in another way")
    careful = {
        setter: f"_guard.global_settings.unless_changed({name!r}, _this_compile, ...)"
        for setter, name in used.items()
    }
    careful["guards.check()"] = "... or _this_compile.changed_settings"
    edits.needs(retracing.apply)
    listening = inside("compiles.Compile()", "_this_compile")
    edits.rewrite(convert_frame, "preserve_global_state.<locals>._fn", careful, listening)
    for module, name in SETTERS:
        edits.rewrite(module, name, inside("global_settings.Setting()", "_setting", unless_in_dynamo=True))


def _values() -> dict[str, object]:
    return {
        "dtype": torch.get_default_dtype(),
        "deterministic": torch.get_deterministic_debug_mode(),
        "precision": torch._C._get_fp32_precision_getter("cuda", "matmul"),
    }


class Setting(Holding):
    """One call of a setter. At its end, the compiles of other threads are told what it has changed."""

    def __init__(self) -> None:
        super().__init__(_writing)
        self.before: dict[str, object] = {}

    def begin(self) -> None:
        super().begin()
        self.dynamos_view = convert_frame.GlobalStateGuard()
        self.before = _values()

    def end(self) -> None:
        if self.before:
            changed = {name for name, value in _values().items() if value != self.before[name]}
            if not self.dynamos_view.check():
                changed.add("something that graphs depend on")
            for compile_ in Compile.of_other_threads():
                compile_.changed_settings |= changed
        super().end()


def unless_changed(name: str, compile_: Compile, setter: Any) -> Any:
    def write_back(*args: Any, **kwargs: Any) -> None:
        if name not in compile_.changed_settings:
            setter(*args, **kwargs)

    return functools.partial(Holding(_writing).run, write_back)
