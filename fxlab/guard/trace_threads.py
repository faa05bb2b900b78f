"""Which threads take part in a symbolic trace, besides the one that began it.

A thread takes part while it runs a module call that was passed one of the trace's proxies, or a job that
the traced code gave it: a new thread, a task in a ThreadPoolExecutor, or an item from a queue.Queue.
"""

import functools
import gc
import inspect
import threading
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch.fx import Proxy, Tracer
from torch.fx.experimental.proxy_tensor import PythonKeyTracer

# An argument may hold a whole data set, so only the start of each container is searched for proxies.
DEPTH, BREADTH = 5, 16


class Part(NamedTuple):
    """A thread's part in a trace. A job without a proxy may be unrelated work, such as logging."""

    tracer: Any
    has_proxy: bool


_mine = threading.local()  # `part`, for the call or the job that this thread is running


class Route:
    """Stands where a trace patches a method of nn.Module. It gives each thread that patch or the original."""

    def __init__(self, patcher: Any, cls: type, name: str, traced: Any) -> None:
        self.patcher, self.traced, self.plain = patcher, traced, inspect.getattr_static(cls, name)
        self.thread, self.is_call = threading.get_ident(), name == "__call__"
        self.jobs: dict[int, tuple[object, Part]] = {}  # by id; holding the job keeps its id in use
        cells = dict(zip(traced.__code__.co_freevars, traced.__closure__ or (), strict=True))
        tracer = cells["self"].cell_contents if "self" in cells else None
        # make_fx works through dispatch modes, which stay on their thread, and hands out no proxies.
        is_symbolic = isinstance(tracer, Tracer) and not isinstance(tracer, PythonKeyTracer)
        self.tracer: Any = tracer if is_symbolic else None

    def __get__(self, module: Any, cls: type | None = None) -> Any:
        if threading.get_ident() == self.thread:
            return self.traced.__get__(module, cls)
        if self.tracer is None:
            return self.plain.__get__(module, cls)
        # A module of the traced model needs no proxy to be traced: `self.weight * 2` is enough.
        if _my_part().tracer is self.tracer and module in (None, *(self.tracer.submodule_paths or ())):
            return self.traced.__get__(module, cls)
        if self.is_call and module is not None:
            return MethodType(self._call_as_the_arguments_say, module)
        return self.plain.__get__(module, cls)

    def _call_as_the_arguments_say(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _holds_proxy([args, kwargs], self.tracer):
            return self.plain.__get__(module, type(module))(*args, **kwargs)
        outer, _mine.part = _my_part(), Part(self.tracer, True)
        try:
            return self.traced(module, *args, **kwargs)
        finally:
            _mine.part = outer


def open_routes() -> Iterator[Route]:
    """One for each trace that is under way, the latest first."""
    route = vars(torch.nn.Module)["__call__"]
    while type(route) is Route:
        yield route
        route = route.plain


def thread_served(with_proxy: bool = False) -> int:
    """The other thread whose trace this one takes part in, or 0."""
    for route in open_routes():
        if route.thread == threading.get_ident():
            break
        if route.tracer is not None and (part := _my_part()).tracer is route.tracer:
            return route.thread if part.has_proxy or not with_proxy else 0
    return 0


def give(job: object, *contents: object) -> None:
    """Note a thread, a pool's task or a queue, if it is traced code that is handing it work."""
    for route in open_routes():
        if route.tracer is not None and route.thread in (threading.get_ident(), thread_served()):
            route.jobs[id(job)] = job, Part(route.tracer, _holds_proxy(contents, route.tracer))


def take(job: object, is_all_it_does: bool) -> None:
    """This thread begins a job. A pool's task replaces its thread's last one; a queue's item adds to it."""
    if (part := _part_in(job)).tracer is not None or is_all_it_does:
        _mine.part = part


def _my_part() -> Part:
    return getattr(_mine, "part", None) or _part_in(threading.current_thread())


def _part_in(job: object) -> Part:
    return next(
        (route.jobs[id(job)][1] for route in open_routes() if id(job) in route.jobs), Part(None, False)
    )


def _holds_proxy(items: Any, tracer: Any) -> bool:
    for _ in range(DEPTH):
        if any(issubclass(type(item), Proxy) and vars(item).get("tracer") is tracer for item in items):
            return True
        items = [inner for item in items for inner in _contents(item)[:BREADTH]]
    return False


def _contents(item: Any) -> Any:
    """Looks inside containers and closures without running any of the user's code."""
    if type(item) is FunctionType:
        return item.__closure__ or ()
    is_container = issubclass(type(item), (tuple, list, dict, CellType, functools.partial))
    return gc.get_referents(item) if is_container else ()
