import torch
import torch._dynamo
import torch._inductor.compile_fx

from fxlab import guard

from .helpers import compiled, in_thread, raises


def case_error_on_graph_break_holds_for_its_own_thread():
    def breaks():
        return compiled(lambda x: (torch._dynamo.graph_break(), x + 1)[1])(torch.ones(1)).item()

    guard.install()
    with torch._dynamo.error_on_graph_break(True):
        assert in_thread(breaks) == 2
        torch._dynamo.reset()
        with raises(torch._dynamo.exc.Unsupported, "graph_break"):
            breaks()
