"""Which threads take part in a symbolic trace, besides the one that began it.

A thread takes part while it runs a module call that was passed one of the trace's proxies, or a job that
the traced code gave it in one of the ways that hand_overs.py lists. Its context there then has the trace as a
key, whose value says whether it holds a proxy.
"""

import functools
import gc
import inspect
import math
import threading
import weakref
from types import CellType, FunctionType, MethodType
from typing import Any

from torch.fx import Proxy, Tracer
from torch.fx.experimental.proxy_tensor import PythonKeyTracer
from torch.fx.proxy import TraceError

from . import hand_overs

open_routes: list["Route"] = []  # those of every trace that is under way, the latest first


class Route:
    """Stands where a trace patches a method of nn.Module. It gives each thread that patch or the original."""

    def __init__(self, patcher: Any, cls: type, name: str, traced: Any) -> None:
        self.patcher, self.cls, self.name = patcher, cls, name
        self.traced, self.plain = traced, inspect.getattr_static(cls, name)
        self.thread = threading.get_ident()
        self.trace = weakref.ref(patcher)  # weak, so that a worker's context does not keep the model alive
        tracer = inspect.getclosurevars(traced).nonlocals.get("self")
        # make_fx works through dispatch modes, which stay on their thread, and hands out no proxies.
        is_symbolic = isinstance(tracer, Tracer) and not isinstance(tracer, PythonKeyTracer)
        self.tracer: Any = tracer if is_symbolic else None

    def patch(self) -> None:
        """The trace's patcher calls this and revert(), as it does for each of its patches."""
        setattr(self.cls, self.name, self)
        if self.name == "__call__":
            open_routes.insert(0, self)
            if self.tracer is not None:
                hand_overs.listeners[self.trace] = self._part_for

    def revert(self) -> None:
        setattr(self.cls, self.name, self.plain)
        if self in open_routes:
            open_routes.remove(self)
            hand_overs.stop_listening(self.trace)

    def _part_for(self, work: object) -> bool | None:
        """Whether the `work` holds a proxy. A job without one may be unrelated, such as logging."""
        if self.thread not in (threading.get_ident(), thread_served()):
            return None
        return _holds_proxy([work], self.tracer)

    def __get__(self, module: Any, cls: type | None = None) -> Any:
        if threading.get_ident() == self.thread:
            return self.traced.__get__(module, cls)
        if self.tracer is None:
            return self.plain.__get__(module, cls)
        # A module of the traced model needs no proxy to be traced: `self.weight * 2` is enough.
        # This compares ids, because a module may have an __eq__ of its own, as torchmetrics' have.
        if id(module) in map(id, (None, *(self.tracer.submodule_paths or ()))):
            if self.trace in hand_overs.mine.context:
                return self.traced.__get__(module, cls)
            if self.name == "__getattr__" and module is not None:
                vars(self.tracer).setdefault("_guard_constants", len(self.tracer.tensor_attrs))
        if self.name == "__call__" and module is not None:
            return MethodType(self._call_as_the_arguments_say, module)
        return self.plain.__get__(module, cls)

    def _call_as_the_arguments_say(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _holds_proxy([args, kwargs], self.tracer):
            return self.plain.__get__(module, type(module))(*args, **kwargs)
        mine = hand_overs.mine
        outer = mine.given, mine.context
        try:
            mine.given = mine.context = mine.context | {self.trace: True}
            return self.traced(module, *args, **kwargs)
        finally:
            mine.given, mine.context = outer


def thread_served(with_proxy: bool = False) -> int:
    """The other thread whose trace this one takes part in, or 0."""
    for route in open_routes.copy():
        if route.thread == threading.get_ident():
            break
        if (has_proxy := hand_overs.mine.context.get(route.trace)) is not None:
            return route.thread if has_proxy or not with_proxy else 0
    return 0


def refuse_baked_weights(tracer: Any) -> None:
    """At the end of a trace. A thread that took no part got real weights, and may have sent back a result."""
    if len(tracer.tensor_attrs) > vars(tracer).pop("_guard_constants", math.inf):
        raise TraceError(
            "fxlab.guard: a thread that takes no part in this trace used the model, and the graph then "
            "gained a constant tensor, which may hold the model's weights. If that thread works for the "
            "traced code, hand it the work through a ThreadPoolExecutor, a ThreadPool or a queue.Queue. "
            "If it does not, trace a copy.deepcopy() of the model."
        )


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
