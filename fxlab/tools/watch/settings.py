"""Hear a process-wide setting put back to a value that another thread wanted only for a while,
and a compile that met such a value.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import decorators, eval_frame

from . import compile_holds, patching, spans, watcher
from .call_sites import own_line
from .threads import Party, name_of

# A compile reads these, and dynamo has no guard for them: the attention backends, cuDNN and oneDNN.
KEPT_BY_A_GRAPH = re.compile("sdp|_enabled")


@dataclass
class _Change:
    """Lasts from a thread's write until it writes back what it found."""

    found: object
    made_by: _Change | None
    party: Party
    began: float = field(default_factory=time.monotonic)
    threads_then: list[threading.Thread] = field(default_factory=threading.enumerate)
    is_over: bool = False


class _Setting:
    def __init__(self, name: str, read: Callable[[], object]) -> None:
        self.name, self._read = name, read
        self.mine = threading.local()
        self.in_force: _Change | None = None
        self.last_writer: Party = {}

    def read(self) -> object:
        with contextlib.suppress(RuntimeError):  # some getters raise once two ways to set TF32 are mixed
            return self._read()
        return None

    def write(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        before = self.read()
        result = original(*args, **kwargs)
        after, change = self.read(), getattr(self.mine, "change", None)
        me = {"other": name_of(), "other_line": own_line()}
        overwritten = None  # the thread whose change this write undoes or revives
        if _is_write_back():
            overwritten = self.last_writer
        elif change and after == change.found:
            earlier = change.made_by
            overwritten = earlier.party if earlier and earlier.is_over else None
            change.is_over, self.in_force, self.mine.change = True, earlier, None
            if after != before:
                self._report_compile_during(change)
        else:
            self.mine.change = change or _Change(before, self.in_force, me)
            self.in_force = self.mine.change if after != before else self.in_force
        if after != before:
            self.last_writer = me
            if overwritten and overwritten["other"] != me["other"]:
                what = f"put {self.name} back to {after}, which another thread had set only for a while"
                watcher.report("setting-left", what, **overwritten)
            if watcher.IS_CHECK:
                compile_holds.take_turn(f"sets {self.name}")
        return result

    def _report_compile_during(self, change: _Change) -> None:
        span = spans.of_another_thread("compile", since=change.began)
        if not span or not KEPT_BY_A_GRAPH.search(self.name):
            return
        # A block of the main thread's around a worker's whole life is meant for that worker.
        if span.thread in change.threads_then or threading.current_thread() is not threading.main_thread():
            what = f"compiled while another thread had changed {self.name} for a while"
            watcher.report(
                "setting-compiled",
                what,
                thread=name_of(span.thread),
                line=span.line,
                submitted_at=span.submitted_at,
                **change.party,
            )


def _is_write_back() -> bool:
    """Dynamo calls the setter, or its wrapper in torch."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe(2)), 6)
    return any(frame.f_code.co_qualname == "preserve_global_state.<locals>._fn" for frame, _ in callers)


def listen() -> None:
    """Torch has no list of its switches, so take every setter that the source of torch.backends names."""
    source = "".join(path.read_text("utf-8") for path in Path(torch.__file__).parent.glob("backends/**/*.py"))
    setters = {"_set_default_dtype", "_set_deterministic_algorithms", "_set_float32_matmul_precision"}
    setters.update(name for name in re.findall(r"\b_set_\w+", source) if hasattr(torch._C, name))
    # Properties such as cudnn.benchmark took hold of their setters when torch was imported.
    backends = [module for name, module in list(sys.modules.items()) if name.startswith("torch.backends")]
    properties = [
        each for module in backends for each in vars(type(module)).values() if hasattr(each, "setter")
    ]
    matmul = _Setting("the matmul precision", _matmul_precision)

    @functools.cache
    def precision_of(backend: str, operator: str) -> _Setting:
        read = functools.partial(torch._C._get_fp32_precision_getter, backend, operator)
        name = f"the precision of {backend} {operator}"
        return matmul if operator == "matmul" else _Setting(name, read)

    def write_precision(original: Any, backend: str, operator: str, *args: Any, **kwargs: Any) -> None:
        precision_of(backend, operator).write(original, backend, operator, *args, **kwargs)

    for setter in setters:
        original, name = getattr(torch._C, setter), setter.removeprefix("_set_")
        getters = f"_get_{name}", f"get_{name}", f"_get_{name.removeprefix('sdp_use_')}_sdp_enabled"
        read = next((getattr(torch._C, getter) for getter in getters if hasattr(torch._C, getter)), None)
        if setter in ("_set_float32_matmul_precision", "_set_cublas_allow_tf32"):  # older ways to set it
            patching.wrap(torch._C, setter, matmul.write)
        elif read:
            patching.wrap(torch._C, setter, _Setting(f"torch's {name}", read).write)
        for each in properties:
            if each.setter is original:
                each.setter = getattr(torch._C, setter)
    patching.wrap(torch._C, "_set_fp32_precision_setter", write_precision)

    stance = _Setting("the compiler's stance", lambda: eval_frame._stance.stance)

    def write_stance(original: Any, new: Any) -> Any:
        """A `with set_stance(...)` sets its stance twice, and the second time is no change."""
        return original(new) if new is eval_frame._stance else stance.write(original, new)

    patching.wrap(decorators, "_set_stance", write_stance)


def _matmul_precision() -> str:
    """In the older way's words, however it was set."""
    if torch._C._get_fp32_precision_getter("mkldnn", "matmul") == "bf16":
        return "medium"
    return "high" if torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32" else "highest"
