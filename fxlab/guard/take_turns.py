"""Traces, exports and compiles take turns; calls to code that is already compiled do not."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch.export import ExportedProgram, _trace
from torch.fx import _symbolic_trace
from torch.fx.experimental.proxy_tensor import _MakefxTracer

from .edits import Edits
from .turn_lock import TurnLock


def apply(edits: Edits) -> None:
    lock = TurnLock(convert_frame.compile_lock)

    @contextlib.contextmanager
    def turn() -> Iterator[None]:
        # A backward inside the trace must stay on this thread: autograd's could be waiting for the turn.
        with lock.tracing(), torch.autograd.set_multithreading_enabled(False):
            yield

    def in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
        def run_in_turn(*args: Any, **kwargs: Any) -> Any:
            with turn():
                return function(*args, **kwargs)

        return run_in_turn

    def patcher_in_turn(new_patcher: Callable[..., Any]) -> Callable[..., Any]:
        @contextlib.contextmanager
        def patching(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with turn(), new_patcher(*args, **kwargs) as patcher:
                try:
                    yield patcher
                finally:
                    with lock:  # whoever was let in beside this trace must unpatch first
                        pass

        return lambda *args, **kwargs: patching(*args, **kwargs)

    edits.replace(convert_frame, "compile_lock", lock)
    edits.wrap(_symbolic_trace, "_new_patcher", patcher_in_turn)
    # These change global state before they reach Tracer.trace, so their turn starts earlier.
    edits.wrap(_MakefxTracer, "trace", in_turn)
    edits.wrap(_trace, "_export", in_turn)
    edits.wrap(_trace, "_export_for_training", in_turn)
    edits.wrap(ExportedProgram, "run_decompositions", in_turn)


def _after_fork() -> None:
    if isinstance(convert_frame.compile_lock, TurnLock):
        convert_frame.compile_lock.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
