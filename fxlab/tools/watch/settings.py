"""Hear a process-wide setting put back to a value that another thread wanted only for a while."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import patching
from .call_sites import own_line
from .compile_holds import Holds
from .threads import name_of
from .watcher import Watcher

# These three write one setting, in older and newer ways.
MATMUL_PRECISION = ("_set_float32_matmul_precision", "_set_cublas_allow_tf32", "_set_fp32_precision_setter")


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
        self.name, self._read, self.watcher, self.holds = name, read, watcher, holds
        self.mine = threading.local()
        self.in_force: _Change | None = None
        self.last_change: tuple[threading.Thread, str | None] = threading.current_thread(), None

    def read(self) -> object:
        with contextlib.suppress(
            RuntimeError
        ):  # some getters raise once two ways to set TF32 have been mixed
            return self._read()
        return None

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
                    "other": name_of(overwritten[0]),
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
    """Torch has no list of its switches, so take every setter that the source of torch.backends names."""
    source = "".join(path.read_text("utf-8") for path in Path(torch.__file__).parent.glob("backends/**/*.py"))
    setters = {"_set_default_dtype", "_set_deterministic_algorithms", *MATMUL_PRECISION}
    setters.update(name for name in re.findall(r"\b_set_\w+", source) if hasattr(torch._C, name))
    # Properties such as cudnn.benchmark took hold of their setters when torch was imported.
    backends = [module for name, module in list(sys.modules.items()) if name.startswith("torch.backends")]
    properties = [
        each for module in backends for each in vars(type(module)).values() if hasattr(each, "setter")
    ]
    precision = _Setting("the matmul precision", _matmul_precision, watcher, holds)
    for setter in setters:
        original, name = getattr(torch._C, setter), setter.removeprefix("_set_")
        getters = f"_get_{name}", f"get_{name}", f"_get_{name.removeprefix('sdp_use_')}_sdp_enabled"
        read = next((getattr(torch._C, getter) for getter in getters if hasattr(torch._C, getter)), None)
        if setter in MATMUL_PRECISION:
            patching.wrap(torch._C, setter, precision.write)
        elif read:
            patching.wrap(torch._C, setter, _Setting(f"torch's {name}", read, watcher, holds).write)
        for each in properties:
            if each.setter is original:
                each.setter = getattr(torch._C, setter)


def _matmul_precision() -> str:
    """In the older way's words, however it was set."""
    if torch._C._get_fp32_precision_getter("mkldnn", "matmul") == "bf16":
        return "medium"
    return "high" if torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32" else "highest"
