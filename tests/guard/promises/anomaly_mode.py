import re
import warnings
from contextlib import suppress

import torch
import torch._dynamo
import torch._inductor.compile_fx

from fxlab import guard

from .helpers import compiled


def case_the_users_own_anomaly_mode_works():
    guard.install()
    x = torch.full((2,), -1.0, requires_grad=True)
    with torch.autograd.detect_anomaly():
        try:
            compiled(torch.sqrt)(x).sum().backward()
        except RuntimeError as error:
            assert "returned nan" in str(error), error
        else:
            raise AssertionError("the nan went unnoticed")


def case_a_backward_that_fails_to_trace_still_names_its_forward():
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + 1)
        backward = staticmethod(lambda context, gradient: 1 / 0)

    broken = torch.compiler.allow_in_graph(lambda x: Broken.apply(x))
    guard.install()
    with warnings.catch_warnings(record=True) as caught, suppress(torch._dynamo.exc.BackendCompilerFailed):
        warnings.simplefilter("always")
        compiled(lambda x: broken(x.sin()))(torch.ones(1, requires_grad=True))
    assert any(re.search("(?s)in BrokenBackward.*broken.x.sin", str(w.message)) for w in caught), caught


def case_a_context_may_have_a_name_and_warnings_may_be_errors():
    @torch.library.custom_op("promises::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def keep_a_name(ctx, inputs, output):
        ctx.name = "a layer"

    def cannot_be_traced(ctx, gradient):
        return gradient * (0 if torch.equal(gradient, gradient * 0) else 2)

    double.register_fake(torch.empty_like)
    double.register_autograd(cannot_be_traced, setup_context=keep_a_name)
    guard.install()
    warnings.filterwarnings("error", "Error detected")
    x = torch.ones(2, requires_grad=True)
    compiled(lambda x: double(x) + 1)(x).sum().backward()
    assert x.grad.tolist() == [2, 2]
