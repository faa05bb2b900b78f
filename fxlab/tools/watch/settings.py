"""Hear a process-wide setting put back to a value that another thread wanted only for a while."""

from __future__ import annotations

import itertools
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import hooks
from .holds import Holds
from .watcher import Watcher, own_line

SETTINGS = {  # the setter in torch._C: what it sets, and its getter there
    "_set_default_dtype": ("the default dtype", "get_default_dtype"),
    "_set_deterministic_algorithms": ("deterministic mode", "_get_deterministic_algorithms"),
    "_set_cudnn_enabled": ("cuDNN's switch", "_get_cudnn_enabled"),
    "_set_cudnn_benchmark": ("cuDNN's benchmark mode", "_get_cudnn_benchmark"),
    "_set_mkldnn_enabled": ("oneDNN's switch", "_get_mkldnn_enabled"),
    "_set_sdp_use_flash": ("flash attention's switch", "_get_flash_sdp_enabled"),
    "_set_sdp_use_math": ("math attention's switch", "_get_math_sdp_enabled"),
    "_set_sdp_use_mem_efficient": ("efficient attention's switch", "_get_mem_efficient_sdp_enabled"),
}


@dataclass
class _Change:
    """Lasts from a thread's write until it writes back what it found."""

    found: object
    made_by: _Change | None
    thread: threading.Thread
    line: str | None
    is_over: bool = False


class _Setting:
    def __init__(self, name: str, read: Callable[[], object], watcher: Watcher, holds: Holds | None) -> None:
        self.name, self.read, self.watcher, self.holds = name, read, watcher, holds
        self.mine = threading.local()
        self.in_force: _Change | None = None
        self.last_change: tuple[threading.Thread, str | None] = threading.current_thread(), None

    def write(self, original: Any, *args: Any, **kwargs: Any) -> None:
        me, before = threading.current_thread(), self.read()
        original(*args, **kwargs)
        after, change = self.read(), getattr(self.mine, "change", None)
        overwritten = None  # the other thread, and its line, if this write undoes or revives its change
        if _is_write_back():
            overwritten = self.last_change if self.last_change[0] is not me else None
        elif change and after == change.found:
            earlier = change.made_by
            overwritten = (earlier.thread, earlier.line) if earlier and earlier.is_over else None
            change.is_over, self.in_force, self.mine.change = True, earlier, None
        else:
            self.mine.change = change or _Change(before, self.in_force, me, own_line())
            self.in_force = self.mine.change if after != before else self.in_force
        if after != before:
            self.last_change = me, own_line()
            if overwritten and overwritten[0] is not me:
                what = (
                    f"put {self.name} back to {after}, a value that another thread had set only for a while"
                )
                other: dict[str, Any] = {
                    "other": self.watcher.name_of(overwritten[0]),
                    "other_line": overwritten[1],
                }
                self.watcher.report("setting-left", what, **other)
            if self.holds:
                self.holds.take_turn(f"sets {self.name}")


def _is_write_back() -> bool:
    """Dynamo calls the setter, or its wrapper in torch."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe(2)), 6)
    return any(frame.f_code.co_qualname == "preserve_global_state.<locals>._fn" for frame, _ in callers)


def listen(watcher: Watcher, holds: Holds | None) -> None:
    for setter, (name, getter) in SETTINGS.items():
        hooks.wrap(torch._C, setter, _Setting(name, getattr(torch._C, getter), watcher, holds).write)
    precision = _Setting("the matmul precision", _matmul_precision, watcher, holds)
    for setter in ("_set_float32_matmul_precision", "_set_cublas_allow_tf32", "_set_fp32_precision_setter"):
        hooks.wrap(torch._C, setter, precision.write)


def _matmul_precision() -> str:
    """Torch's own getter raises once the old and the new way of setting it have been mixed."""
    if torch._C._get_fp32_precision_getter("mkldnn", "matmul") == "bf16":
        return "medium"
    return "high" if torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32" else "highest"
