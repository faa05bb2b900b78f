"""A compile leaves another thread's change to the default dtype, or to a like setting, as it is.

Dynamo would write back the value that it began with, which may have been that thread's for a moment only.
And a graph traced while a setting moved fits neither value, so it is traced again.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame

from . import write_backs
from .duplicate_compiles import used_once
from .edits import CannotApply, Edits
from .rewriting import BODY, rewrite

ATTEMPTS = 3
# How torch's releases write each one back.
WRITE_BACKS = {
    "torch.set_default_dtype": "dtype",
    "torch.use_deterministic_algorithms": "deterministic",
    "torch._C._set_deterministic_algorithms": "deterministic",
    "torch._C._set_fp32_precision_setter": "precision",
    "torch.backends._set_fp32_precision_state": "precision",
    "torch._C._unset_default_mobile_cpu_allocator": "allocator",
}
SETTERS = (
    (torch, "set_default_dtype"),
    (torch, "set_default_tensor_type"),
    (torch, "use_deterministic_algorithms"),
    (torch, "set_deterministic_debug_mode"),
    (torch, "set_float32_matmul_precision"),
    (torch.backends.cuda, "cuBLASModule.__setattr__"),
)

_under_way: set[_Attempt] = set()


def apply(edits: Edits) -> None:
    names = convert_frame.preserve_global_state(int).__code__.co_names
    used = {setter: name for setter, name in WRITE_BACKS.items() if setter.rpartition(".")[2] in names}
    if set(used.values()) != set(WRITE_BACKS.values()):
        raise CannotApply("preserve_global_state writes its settings back in another way")
    write_backs.prepare(edits)
    write_backs.protect(edits, convert_frame, "preserve_global_state.<locals>._fn", used, settings)
    heard = {BODY: "if _guard_in_dynamo(): ...\nelse:\n with _guard_moving(): ..."}
    for module, name in SETTERS:
        rewrite(
            edits,
            module,
            name,
            heard,
            _guard_moving=_moving,
            _guard_in_dynamo=torch.compiler.is_dynamo_compiling,
        )
    retrying = {
        BODY: "for attempt in _guard_attempts():\n with attempt: ...",
        "_compile(": "attempt.settle(...)",
    }
    rewrite(edits, convert_frame, "ConvertFrameAssert.__call__", retrying, _guard_attempts=_attempts)


def settings() -> dict[str, Any]:
    return {
        "dtype": torch.get_default_dtype,
        "deterministic": torch.get_deterministic_debug_mode,
        "precision": functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul"),
        "allocator": torch._C._is_default_mobile_cpu_allocator_set,
    }


@contextlib.contextmanager
def _moving() -> Iterator[None]:
    """A setting may move and move back within one compile, so its value at the end tells too little."""
    before = convert_frame.GlobalStateGuard()
    write_backs.before_own_change()
    yield
    write_backs.after_own_change()
    if not before.check():
        for attempt in list(_under_way):
            attempt.heard |= attempt.thread != threading.get_ident()


class _Moved(Exception):
    pass


class _Attempt:
    def __init__(self, is_last: bool) -> None:
        self.is_last, self.thread, self.heard = is_last, threading.get_ident(), False

    def __enter__(self) -> None:
        _under_way.add(self)
        self._began_with, self._others = convert_frame.GlobalStateGuard(), write_backs.activity_elsewhere()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        _under_way.discard(self)
        return isinstance(error, _Moved) or (
            isinstance(error, Exception) and not self.is_last and self._moved()
        )

    def _moved(self) -> bool:
        return self.heard or not (
            self._began_with.check() or write_backs.activity_elsewhere() == self._others
        )

    def settle(self, result: Any) -> Any:
        if result.guarded_code is None or not self._moved():
            return result
        if not self.is_last:
            raise _Moved
        message = "fxlab.guard: another thread keeps changing a process-wide setting, so a graph is not kept"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return used_once(result.guarded_code)


def _attempts() -> list[_Attempt]:
    return [_Attempt(is_last=number == ATTEMPTS) for number in range(1, ATTEMPTS + 1)]
