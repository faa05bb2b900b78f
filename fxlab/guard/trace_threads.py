"""Which threads take part in a trace: the one that began it, and those that the traced code gave work.

A thread answers for itself, from its own stack. It takes part if it holds one of the trace's proxies.
"""

from __future__ import annotations

import inspect
import itertools
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.fx import Proxy, Tracer
from torch.fx.experimental.proxy_tensor import PythonKeyTracer

# A frame may hold a whole data set, so only the start of each container is searched.
DEPTH, BREADTH = 3, 16


class Route:
    """Stands where a trace patches a method. It hands out one function or the other, and adds no frame."""

    def __init__(self, cls: type, name: str, traced: Any) -> None:
        self.traced, self.plain = traced, inspect.getattr_static(cls, name)
        self.thread, self.is_call = threading.get_ident(), name == "__call__"
        self.jobs: dict[int, object] = {}  # the threads and pool tasks that the traced code has made
        cells = dict(zip(traced.__code__.co_freevars, traced.__closure__ or (), strict=True))
        tracer = cells["self"].cell_contents if "self" in cells else None
        # make_fx works through modes, which stay on their thread, and hands out no proxies.
        self.tracer = (
            tracer if isinstance(tracer, Tracer) and not isinstance(tracer, PythonKeyTracer) else None
        )

    def __get__(self, module: Any, cls: type | None = None) -> Any:
        takes_part = threading.get_ident() == self.thread
        if not takes_part and self.tracer is not None:
            # A part of the traced model needs no proxy to be traced: `self.weight * 2` is enough.
            is_part = module is None or module in (self.tracer.submodule_paths or ())
            takes_part = (is_part or self.is_call) and self.is_served(by_any_job=is_part)
        return (self.traced if takes_part else self.plain).__get__(module, cls)

    def is_served(self, by_any_job: bool = False) -> bool:
        level = list(_own_variables())
        jobs = [item for item in level if id(item) in self.jobs]
        if jobs and by_any_job:
            return True
        level += map(vars, jobs)
        for _ in range(DEPTH + 1):
            if any(
                issubclass(type(item), Proxy) and vars(item).get("tracer") is self.tracer for item in level
            ):
                return True
            level = [inner for item in level for inner in _first_items(item)]
        return False


def _open_routes() -> Iterator[Route]:
    route = vars(torch.nn.Module)["__call__"]
    while type(route) is Route:
        yield route
        route = route.plain


def thread_served() -> int:
    """The other thread whose trace this one is working for, or 0."""
    for route in _open_routes():
        if route.thread == threading.get_ident():
            break
        if route.tracer is not None and route.is_served():
            return route.thread
    return 0


def hand_over(job: object) -> None:
    """Note a thread or a pool's task, if traced code is making it."""
    for name in ("__call__", "__getattr__"):
        route = vars(torch.nn.Module)[name]
        while type(route) is Route:
            if route.tracer and (route.thread == threading.get_ident() or route.is_served(by_any_job=True)):
                route.jobs[id(job)] = job
            route = route.plain


def _own_variables() -> Iterator[Any]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            variables = frame.f_locals
            yield from list(variables.values())
            # Before Python 3.13 this is a copy, kept by the frame, which would keep its tensors alive.
            if type(variables) is dict and sys.getrefcount(variables) == 3:
                variables.clear()
        frame = frame.f_back


def _first_items(container: Any) -> list[Any]:
    for kind, items in ((tuple, tuple.__iter__), (list, list.__iter__), (dict, dict.values)):
        if issubclass(type(container), kind):
            return list(itertools.islice(items(container), BREADTH))
    return []
