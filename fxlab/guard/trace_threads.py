"""Which threads take part in a symbolic trace, besides the one that began it.

A thread takes part while it runs a module call that was passed one of the trace's proxies, or a job that
the traced code gave it: a new thread, a task in a ThreadPoolExecutor, or an item from a queue.Queue.
"""

import functools
import gc
import inspect
import threading
import weakref
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch.fx import Proxy, Tracer
from torch.fx.experimental.proxy_tensor import PythonKeyTracer

from .warning import warn_once


class Part(NamedTuple):
    """A thread's part in a trace. A job without a proxy may be unrelated work, such as logging."""

    trace: object  # a weak reference to its patcher, so that a worker does not keep the model alive
    has_proxy: bool


NO_PART = Part(None, False)
open_routes: list["Route"] = []  # those of every trace that is under way, the latest first
_mine = threading.local()  # `part`, for the call or the job that this thread is running


class Route:
    """Stands where a trace patches a method of nn.Module. It gives each thread that patch or the original."""

    def __init__(self, patcher: Any, cls: type, name: str, traced: Any) -> None:
        self.patcher, self.cls, self.name = patcher, cls, name
        self.traced, self.plain = traced, inspect.getattr_static(cls, name)
        self.thread, self.trace = threading.get_ident(), weakref.ref(patcher)
        self.jobs: dict[int, tuple[object, Part]] = {}  # by id; holding the job keeps its id in use
        tracer = inspect.getclosurevars(traced).nonlocals.get("self")
        # make_fx works through dispatch modes, which stay on their thread, and hands out no proxies.
        is_symbolic = isinstance(tracer, Tracer) and not isinstance(tracer, PythonKeyTracer)
        self.tracer: Any = tracer if is_symbolic else None

    def patch(self) -> None:
        """The trace's patcher calls this and revert(), as it does for each of its patches."""
        setattr(self.cls, self.name, self)
        if self.name == "__call__":
            open_routes.insert(0, self)

    def revert(self) -> None:
        setattr(self.cls, self.name, self.plain)
        if self in open_routes:
            open_routes.remove(self)

    def __get__(self, module: Any, cls: type | None = None) -> Any:
        if threading.get_ident() == self.thread:
            return self.traced.__get__(module, cls)
        if self.tracer is None:
            return self.plain.__get__(module, cls)
        # A module of the traced model needs no proxy to be traced: `self.weight * 2` is enough.
        if _my_part().trace is self.trace and module in (None, *(self.tracer.submodule_paths or ())):
            return self.traced.__get__(module, cls)
        if self.name == "__call__" and module is not None:
            return MethodType(self._call_as_the_arguments_say, module)
        return self.plain.__get__(module, cls)

    def _call_as_the_arguments_say(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _holds_proxy([args, kwargs], self.tracer):
            return self.plain.__get__(module, type(module))(*args, **kwargs)
        outer = _my_part()
        _mine.part = Part(self.trace, True)
        try:
            return self.traced(module, *args, **kwargs)
        finally:
            _mine.part = outer


def thread_served(with_proxy: bool = False) -> int:
    """The other thread whose trace this one takes part in, or 0."""
    for route in open_routes.copy():
        if route.thread == threading.get_ident():
            break
        if (part := _my_part()).trace is route.trace:
            return route.thread if part.has_proxy or not with_proxy else 0
    return 0


def _takes_part_in(route: Route) -> bool:
    return route.thread in (threading.get_ident(), thread_served())


def give(job: object, *contents: object) -> None:
    """Note a thread, a pool's task or a queue, if it is traced code that is handing it work."""
    for route in open_routes.copy():
        if route.tracer is not None and _takes_part_in(route):
            route.jobs[id(job)] = job, Part(route.trace, _holds_proxy(contents, route.tracer))


def take(job: object, is_all_it_does: bool) -> None:
    """This thread begins a job. A pool's task replaces its thread's last one; a queue's item adds to it."""
    part = _part_in(job)
    if part is not NO_PART or is_all_it_does:
        _mine.part = part


def warn_if_outsider(tracer: object) -> None:
    """This thread is using one of the `tracer`'s proxies. If it takes no part, it got that in another way."""
    if any(route.tracer is tracer and not _takes_part_in(route) for route in open_routes.copy()):
        warn_once(
            "a thread that takes no part in a trace has used its proxy, so the graph may hold a weight as a "
            "constant. Hand it the work through a ThreadPoolExecutor, or use install(skip=['module_calls'])."
        )


def _my_part() -> Part:
    return getattr(_mine, "part", None) or _part_in(threading.current_thread())


def _part_in(job: object) -> Part:
    return next((route.jobs[id(job)][1] for route in open_routes.copy() if id(job) in route.jobs), NO_PART)


def _holds_proxy(items: Any, tracer: Any) -> bool:
    """Search containers and closures, to any depth, without running any of the user's code."""
    pending, seen = list(items), set()
    while pending:
        item = pending.pop()
        if issubclass(type(item), Proxy) and vars(item).get("tracer") is tracer:
            return True
        if type(item) is FunctionType:
            pending += item.__closure__ or ()
        elif id(item) not in seen and issubclass(
            type(item), (tuple, list, dict, CellType, functools.partial)
        ):
            seen.add(id(item))
            pending += gc.get_referents(item)
    return False
