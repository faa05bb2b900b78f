import sys

import torch
import torch._dynamo
import torch._inductor.compile_fx
from torch import fx

from fxlab import guard
from fxlab.guard.editing import hooks

from .helpers import compiled, in_thread, parked


def case_the_flags_may_be_written_by_other_libraries():
    from unittest import mock

    guard.install()
    if hasattr(torch.compiler, "_is_exporting_flag"):
        with mock.patch("torch.compiler._is_exporting_flag", True):
            assert torch.compiler.is_exporting()
        assert not torch.compiler.is_exporting()
    if not hasattr(fx._symbolic_trace, "_is_fx_tracing_flag"):
        return

    def traced(x):
        assert fx._symbolic_trace._is_fx_tracing_flag
        with mock.patch.object(fx._symbolic_trace, "_is_fx_tracing_flag", False):
            assert compiled(torch.neg, lambda graph, _: graph.forward)(torch.ones(1)).item() == -1
        assert fx._symbolic_trace.is_fx_tracing()
        return x

    fx.symbolic_trace(traced)
    with parked(lambda: fx.symbolic_trace(lambda x: x + 1)):
        assert not fx._symbolic_trace.is_fx_tracing()
    assert not fx._symbolic_trace._is_fx_tracing_flag


def case_no_other_thread_sees_the_flag_part_way_through_a_write():
    guard.install()
    if (flag := getattr(hooks, "_is_fx_tracing_flag", None)) is None:
        return  # this torch keeps the flag for each thread
    seen = []

    def look_from_another_thread(*_):  # at every call and return, which is where CPython can switch
        seen.append(in_thread(fx._symbolic_trace.is_fx_symbolic_tracing))

    sys.setprofile(look_from_another_thread)
    flag.value = True
    flag.value = False
    sys.setprofile(None)
    assert len(seen) > 10 and not any(seen), seen
