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
