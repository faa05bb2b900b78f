"""Hear a compile put a random generator back past another thread's draws."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..guard.random_state import generators
from ..guard.rewriting import BODY
from . import hooks
from .holds import Holds
from .watcher import Span, Watcher

SETTERS = {
    "cpu": ("torch.random", "set_rng_state", "new_state"),
    "cuda": ("torch.cuda.random", "set_rng_state", "new_state"),
    "python": ("random", "Random.setstate", "state"),
}


def listen(watcher: Watcher, holds: Holds | None) -> None:
    stale = threading.local()  # by generator: states that another thread's draws have left behind

    def read() -> dict[str, object]:
        return {name: state() for name, state in generators().items()}

    def compile_frame(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not watcher.mine():
            vars(stale).clear()
            stale.at_start = read()
        return original(*args, **kwargs)

    def around_hold(span: Span, wait: Callable[[], None]) -> None:
        """This thread sleeps meanwhile, so any draw is another's."""
        before = read() if span.what.startswith("compile") else {}
        wait()
        for name, state in before.items():
            if generators()[name]() != state:
                setattr(stale, name, (stale.at_start[name], state))
                span.beside.add("a thread that draws")

    def setting(name: str, state: Any) -> None:
        if holds:
            if name in vars(stale) and _comparable(state) in getattr(stale, name):
                watcher.report("draws-rewound", f"compiled, which rewound another thread's {name} draws")
        elif (
            name != "python"
            and sys._getframe(2).f_code.co_filename.endswith("convert_frame.py")  # so not by the guard
            and threading.active_count() > 1
            and _comparable(state) != generators()[name]()
        ):
            what = f"compiled, which rewound {name} draws: another thread's, unless the compile made them"
            watcher.report("draws-rewound", what)

    if holds:
        holds.around = around_hold
        hooks.wrap(torch._dynamo.convert_frame, "_compile", compile_frame)
    for name, (module, function, argument) in SETTERS.items():
        hooks.insert(module, function, {BODY: f"_watch_set({name!r}, {argument})\n..."}, _watch_set=setting)


def _comparable(state: Any) -> object:
    if isinstance(state, tuple):
        return state[1]
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return ctypes.string_at(state.data_ptr(), state.numel())
