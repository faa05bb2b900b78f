"""Hear a compile put a random generator back past another thread's draws."""

from __future__ import annotations

import ctypes
import functools
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from ...guard.generators import is_compiling as has_private_generator
from ...guard.rewriting import BODY
from . import hooks
from .holds import Holds
from .watcher import Span, Watcher, other_threads

SETTERS = {
    "cpu": ("torch.random", "set_rng_state", "new_state"),
    "cuda": ("torch.cuda.random", "set_rng_state", "new_state"),
    "python": ("random", "Random.setstate", "state"),
}


def generators() -> dict[str, Callable[[], object]]:
    """By name, a function that reads the state of each generator that threads share."""
    readers: dict[str, Any] = {"python": super(random.Random, random._inst).getstate}
    readers["cpu"] = functools.partial(state_of, torch.default_generator)
    if torch.cuda.is_initialized():  # this has not run on a GPU
        readers["cuda"] = functools.partial(
            state_of, torch.cuda.default_generators[torch.cuda.current_device()]
        )
    return readers


def state_of(generator: Any) -> Any:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())


def listen(watcher: Watcher, holds: Holds | None) -> None:
    drawn = threading.local()  # the generators that another thread used during this one's last compile

    def around_hold(span: Span, wait: Callable[[], None]) -> None:
        """This thread sleeps meanwhile, so any draw is another's."""
        readers = generators() if span.what.startswith("compile") else {}
        before = {name: read() for name, read in readers.items()}
        wait()
        drawn.names = {name for name, read in readers.items() if read() != before[name]}
        span.beside.update(drawn.names)
        drawn.by = span.others[0] if span.others else {}

    def setting(name: str, state: Any) -> None:
        if name == "cpu" and has_private_generator():
            return
        by_dynamo = sys._getframe(2).f_code.co_filename.endswith("convert_frame.py")
        by_its_cpp = name == "python" and torch.__version__ >= "2.12" and not watcher.mine()
        if (by_dynamo or by_its_cpp) and name in getattr(drawn, "names", ()):
            drawn.names.remove(name)
            watcher.report(
                "draws-rewound",
                f"compiled, which rewound another thread's draws ({name} generator)",
                **drawn.by,
            )
        elif by_dynamo and not holds and name != "python" and other_threads():
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                is_rewind = ctypes.string_at(state.data_ptr(), state.numel()) != generators()[name]()
            if is_rewind:
                what = f"compiled, which rewound {name} draws: another thread's, unless the compile made them"
                watcher.report("draws-rewound", what)

    if holds:
        holds.around = around_hold
    for name, (module, function, argument) in SETTERS.items():
        heard = f"_watch_set({name!r}, {argument})"
        # The guard may drop a call of Python's setter, so that one is heard only if it runs to its end.
        body = f"...\nif self is _inst: {heard}" if name == "python" else f"{heard}\n..."
        hooks.insert(module, function, {BODY: body}, _watch_set=setting)
