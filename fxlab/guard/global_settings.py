"""A compile leaves another thread's change to the default dtype, or to a like setting, as it is.

Torch: a compile saves the default dtype, determinism and matmul precision, and writes them back at its end.
Fails: a loader sets bfloat16, a compile begins, the loader restores float32, the compile writes bfloat16.
Change: the setters tell any compile on another thread what they changed. That compile leaves the setting
    alone, and traces again, since a graph traced while a setting moved fits neither value.
Assumes: settings are changed through the SETTERS. A direct call into torch._C is not seen.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame

from . import retracing
from .edits import CannotApply, Edits
from .rewriting import BODY, rewrite
from .waits import TimedLock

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
_listeners: dict[object, tuple[int, set[str]]] = {}  # a compile's thread, and what others have changed


def apply(edits: Edits) -> None:
    names = convert_frame.preserve_global_state(int).__code__.co_names
    used = {setter: name for setter, name in WRITE_BACKS.items() if setter.rpartition(".")[2] in names}
    if set(used.values()) != set(WRITE_BACKS.values()):
        raise CannotApply("preserve_global_state writes its settings back in another way")
    careful = {setter: f"_guard_unless({name!r}, changed_elsewhere, ...)" for setter, name in used.items()}
    careful["guards.check()"] = "... or changed_elsewhere"
    careful[BODY] = "with _guard_changes() as changed_elsewhere: ..."
    hooks = {"_guard_changes": _changes_elsewhere, "_guard_unless": _unless_changed}
    rewrite(edits, convert_frame, "preserve_global_state.<locals>._fn", careful, **hooks)

    announcing = {BODY: "if _guard_in_dynamo(): ...\nelse:\n with _guard_announcing(): ..."}
    hooks = {"_guard_announcing": _announcing, "_guard_in_dynamo": torch.compiler.is_dynamo_compiling}
    for module, name in SETTERS:
        rewrite(edits, module, name, announcing, **hooks)

    retracing.enable(edits)


def _values() -> dict[str, object]:
    return {
        "dtype": torch.get_default_dtype(),
        "deterministic": torch.get_deterministic_debug_mode(),
        "precision": torch._C._get_fp32_precision_getter("cuda", "matmul"),
    }


@contextlib.contextmanager
def _announcing() -> Iterator[None]:
    with _writing.held():
        before, dynamos_view = _values(), convert_frame.GlobalStateGuard()
        yield
        changed = {name for name, value in _values().items() if value != before[name]}
        if not dynamos_view.check():
            changed.add("something that graphs depend on")
        for thread, heard in list(_listeners.values()):
            if thread != threading.get_ident():
                heard.update(changed)
        for attempt in retracing.under_way.copy() if changed else ():
            if attempt.thread != threading.get_ident():
                attempt.changed.add("a process-wide setting")


@contextlib.contextmanager
def _changes_elsewhere() -> Iterator[set[str]]:
    key = object()
    heard: set[str] = set()
    _listeners[key] = threading.get_ident(), heard
    try:
        yield heard
    finally:
        del _listeners[key]


def _unless_changed(name: str, changed_elsewhere: set[str], setter: Any) -> Any:
    def write_back(*args: Any, **kwargs: Any) -> None:
        with _writing.held():
            if name not in changed_elsewhere:
                setter(*args, **kwargs)

    return write_back
