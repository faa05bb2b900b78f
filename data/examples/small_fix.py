"""Stop "Detected that you are using FX to symbolically trace a dynamo-optimized function" in threads.

Copy this file, and call install() before the threads start. It gives each thread its own FX tracing flag,
as torch does from 2.14. That is all it fixes: a compile still shares other state with every thread.
"""

import functools
import threading
import types

import torch
from torch.fx import _symbolic_trace as fx


class ThisThread(threading.local):
    flag = False


class ModuleWithFlagPerThread(types.ModuleType):
    # cond and flex_attention clear the flag from outside its module, so that they can compile in a trace.
    _is_fx_tracing_flag = property(
        lambda module: module._is_fx_tracing_tls.flag,
        lambda module, value: setattr(module._is_fx_tracing_tls, "flag", value),
    )


# These two will run with fx's globals, which have `torch` and none of this file's names.
def is_fx_tracing():
    torch.fx._symbolic_trace.is_fx_tracing_warning()
    return torch.fx._symbolic_trace._is_fx_tracing_tls.flag


def is_fx_symbolic_tracing():
    return torch.fx._symbolic_trace._is_fx_tracing_tls.flag and not torch.compiler.is_compiling()


def install():
    """Patch torch 2.11 to 2.13. Do nothing if the flag is already per thread. Raise if torch does not fit."""
    reads = fx.is_fx_symbolic_tracing.__code__.co_names if hasattr(fx, "is_fx_symbolic_tracing") else ()
    if hasattr(fx, "_is_fx_tracing_tls") or "_fxlab_guard" in reads:
        return  # torch 2.14 or later, an earlier call, or fxlab.guard has done it
    is_plain_module = type(fx) is types.ModuleType
    if reads != ("_is_fx_tracing_flag", "torch", "compiler", "is_compiling") or not is_plain_module:
        raise RuntimeError(f"small_fix does not fit: torch {torch.__version__}, or a patch, has another flag")
    this_thread, trace = ThisThread(), fx.Tracer.trace

    @functools.wraps(trace)
    def trace_on_this_thread(*args, **kwargs):  # trace() still sets the global, which nothing reads now
        before, this_thread.flag = this_thread.flag, True
        try:
            return trace(*args, **kwargs)
        finally:
            this_thread.flag = before

    fx._is_fx_tracing_tls = this_thread
    fx.Tracer.trace = trace_on_this_thread
    fx.__class__ = ModuleWithFlagPerThread
    # New code in the old functions also reaches whatever holds them, such as an earlier torch.compile.
    fx.is_fx_tracing.__code__ = is_fx_tracing.__code__
    fx.is_fx_symbolic_tracing.__code__ = is_fx_symbolic_tracing.__code__
