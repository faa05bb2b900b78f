import torch
import torch._dynamo
import torch._inductor.compile_fx
from torch import fx

from fxlab import guard

from .helpers import compiled, parked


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
