"""Strategy 5: wrap Tracer.trace and the check, so that they agree on thread-local state."""

import functools
import threading
from types import FunctionType
from typing import Any

_this_thread = threading.local()


def tracing_here() -> bool:
    # Runs with torch's globals, where patch() puts both names.
    return getattr(_this_thread, "tracing", False) and globals()["_shared_check"]()


def patch() -> None:
    from torch.fx import _symbolic_trace as module

    trace, shared_check = module.Tracer.trace, module.is_fx_symbolic_tracing

    @functools.wraps(trace)
    def trace_and_remember(*args: Any, **kwargs: Any) -> Any:
        before = getattr(_this_thread, "tracing", False)
        _this_thread.tracing = True
        try:
            return trace(*args, **kwargs)
        finally:
            _this_thread.tracing = before

    module.Tracer.trace = trace_and_remember
    # Still ask the old check: flex_attention and cond clear the flag on purpose, to compile in a trace.
    module._shared_check = FunctionType(shared_check.__code__, vars(module))
    module._this_thread = _this_thread
    shared_check.__code__ = tracing_here.__code__  # reaches functions that are already wrapped
