"""Let a compile undo its own changes to process-wide state, and never another thread's.

Dynamo saves such state and writes it back. The state does not record who changed it. So beside other
threads, this thread watches its own calls wherever a compile runs real code, and writes back only if
those calls explain every change, or if no other thread has run at all.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from .edits import Edits
from .other_threads import cpu_seconds
from .rewriting import BODY, rewrite

# Where a compile runs code on real values. Elsewhere it has fake tensors, which draw nothing.
REAL_CODE = {
    "torch._dynamo.variables.nn_module": ["initialize_lazy_module"],
    "torch._dynamo.variables.functions": ["invoke_and_store_as_constant"],
    "torch._dynamo.variables.user_defined": ["call_random_fn"],
    "torch._dynamo.symbolic_convert": ["InstructionTranslatorBase.IMPORT_NAME"],
    "torch._dynamo.output_graph": ["OutputGraph.call_user_compiler"],
    "torch._dynamo.testing": ["rand_strided"],
    "torch._functorch._aot_autograd.graph_compile": ["_aot_stage2b_compile_forward_or_inference"],
}
# Watching slows Python down, so it stops after this many calls and returns that changed nothing.
EVENTS_WATCHED = 20_000

Readers = Callable[[], dict[str, Callable[[], object]]]


@dataclass(eq=False)
class _Saved:
    read: Callable[[], object]
    expected: object  # the value, had only this thread changed it
    disturbed: bool = False

    def look(self) -> None:
        self.disturbed |= self.read() != self.expected


class _Mine(threading.local):
    def __init__(self) -> None:
        self.saved: list[_Saved] = []
        self.events_left = 0


_mine = _Mine()
_starts = 0


def protect(edits: Edits, module: Any, function: str, setters: dict[str, str], readers: Readers) -> None:
    """`setters` maps the text of each one in that function to the name of its reader."""
    hook = f"_guard_{readers.__name__}"
    changes = {setter: f"{hook}_if_own({name!r}, ...)" for setter, name in setters.items()}
    changes[BODY] = f"with {hook}() as {hook}_if_own: ..."
    rewrite(edits, module, function, changes, **{hook: functools.partial(saving, readers)})


def prepare(edits: Edits) -> None:
    if "_guard_starting" in vars(threading):
        return
    rewrite(edits, threading, "Thread.start", {BODY: "_guard_starting()\n..."}, _guard_starting=_starting)
    for name, functions in REAL_CODE.items():
        for function in functions:
            module = importlib.import_module(name)
            rewrite(edits, module, function, {BODY: "_guard_watch()\n..."}, _guard_watch=watch)


def _starting() -> None:
    global _starts
    _starts += 1  # a thread could begin, draw and end between two looks


def activity_elsewhere() -> tuple[int, list[object]]:
    """Equal at two moments only if no other thread ran in between."""
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    return _starts, [cpu_seconds(thread) or object() for thread in others]


@contextlib.contextmanager
def saving(readers: Readers) -> Iterator[Callable[..., Any]]:
    """Yields if_own(name, setter): the setter, skipped if it could undo another thread's change."""
    others, outer = activity_elsewhere(), _mine.saved
    saved = {name: _Saved(read, read()) for name, read in readers().items()}
    initial = {name: state.expected for name, state in saved.items()}

    def write_back(name: str, setter: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        _stop_watching()
        state = saved[name]
        state.look()
        is_own_change = not state.disturbed and state.expected != initial[name]
        if is_own_change or activity_elsewhere() == others:
            before_own_change()
            setter(*args, **kwargs)
            after_own_change()

    _mine.saved = [*outer, *saved.values()]
    try:
        yield lambda name, setter: functools.partial(write_back, name, setter)
    finally:
        _mine.saved = outer
        _stop_watching()
        watch()  # the code that goes on from here may be a backend's


def watch() -> None:
    """A profiler of the user's own is left alone."""
    if _mine.saved and threading.active_count() > 1 and sys.getprofile() in (None, _on_event):
        _mine.events_left = EVENTS_WATCHED
        sys.setprofile(_on_event)


def _stop_watching() -> None:
    if sys.getprofile() is _on_event:
        sys.setprofile(None)


def _on_event(frame: FrameType, event: str, function: Any) -> None:
    _mine.events_left -= 1
    if event.startswith("c_") and _changes_state(function):
        _mine.events_left = EVENTS_WATCHED
        before_own_change() if event == "c_call" else after_own_change()
    elif _mine.events_left < 0:
        sys.setprofile(None)


def before_own_change() -> None:
    for state in _mine.saved:
        state.look()


def after_own_change() -> None:
    for state in _mine.saved:
        state.expected = state.read()


def _changes_state(function: Any) -> bool:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if owner is random._inst or type(owner) is torch.Generator:
        return not name.startswith("get") or name == "getrandbits"
    return _is_random_op(name) and not torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


@functools.cache
def _is_random_op(name: str) -> bool:
    overloads = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    found = (torch._C._get_operation_overload(op.name, op.overload_name) for op in overloads)
    return any(torch.Tag.nondeterministic_seeded in op[2] for op in found if op)
