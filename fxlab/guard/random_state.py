"""A compile no longer rewinds the random generators past another thread's draws.

Dynamo saves each generator's state and puts it back, to hide draws of its own. That still happens when
those were the only draws, so seeded programs give the same numbers.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame, utils
from torch._functorch import aot_autograd

from . import write_backs
from .edits import Edits
from .rewriting import BODY, rewrite

_python_state = super(random.Random, random._inst).getstate
_recent = threading.local()


def apply(edits: Edits) -> None:
    write_backs.prepare(edits)
    setters = {"torch.random.set_rng_state": "cpu", "torch.cuda.set_rng_state": "cuda"}
    write_backs.protect(edits, utils, "preserve_rng_state", setters, generators)
    if "setstate" in convert_frame.preserve_global_state(int).__code__.co_names:
        setters["random.setstate"] = "python"
    else:
        _take_over_from_cpp(edits)
    write_backs.protect(edits, convert_frame, "preserve_global_state.<locals>._fn", setters, generators)
    muted = "patch('torch.cuda.set_rng_state', {})"
    muting = {muted.format("lambda *args: None"): muted.format("_guard_muted()")}
    rewrite(edits, aot_autograd, "create_aot_state", muting, _guard_muted=_muted_here)


def _muted_here() -> Callable[..., None]:
    """AOTAutograd turns this setter off for a while. Other threads need it, to replay dropout."""
    me, real = threading.get_ident(), torch.cuda.set_rng_state
    return lambda *args, **kwargs: None if threading.get_ident() == me else real(*args, **kwargs)


def generators() -> dict[str, Any]:
    readers = {"python": _python_state, "cpu": functools.partial(_state_of, torch.default_generator)}
    if torch.cuda.is_available():  # this has not run on a GPU
        device = torch.cuda.current_device()
        readers["cuda"] = functools.partial(_state_of, torch.cuda.default_generators[device])
    return readers


def _state_of(generator: Any) -> bytes:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())


def _take_over_from_cpp(edits: Edits) -> None:
    """From torch 2.12, dynamo's C++ saves Python's generator. Drop its restore, and make our own."""
    noting, dropping = {"super().getstate()": "_guard_note(...)"}, "if _guard_from_cpp(state): return\n..."
    rewrite(edits, random, "Random.getstate", noting, _guard_note=_note)
    rewrite(edits, random, "Random.setstate", {BODY: dropping}, _guard_from_cpp=_from_cpp)
    restoring = {BODY: "with _guard_python_rng(): ..."}
    rewrite(edits, convert_frame, "ConvertFrameAssert.__call__", restoring, _guard_python_rng=_python_rng)


def _caller() -> object:
    frame = sys._getframe(2).f_back
    return frame and (id(frame), id(frame.f_code), frame.f_lasti)


def _note(words: object) -> object:
    vars(_recent).setdefault("saves", deque(maxlen=16)).append((_caller(), words))
    return words


def _from_cpp(state: Any) -> bool:
    """C++ has no frame, so its save and its restore seem to come from one instruction."""
    caller = _caller()
    return any(by == caller and state[1] is words for by, words in getattr(_recent, "saves", ()))


@contextlib.contextmanager
def _python_rng() -> Iterator[None]:
    with write_backs.saving(lambda: {"python": _python_state}) as if_own:
        state = random.getstate()
        try:
            yield
        finally:
            if_own("python", random.setstate)(state)
