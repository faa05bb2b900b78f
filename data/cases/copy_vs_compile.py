"""A GraphModule that is copied while another thread compiles can never be compiled.

Expected: `torch.compile` captures the copy, as it does a copy that is made at any other time.

Got: the backend is never called, and the copy runs in eager mode. Nothing warns.

Cause: a compile replaces the global `_forward_from_src` with a version that marks each new `forward` as code
for dynamo to skip. That is meant for its own graphs, but reaches every thread's.

Fix: make that switch, and the one for lazy GraphModules, thread-local.
"""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
inside, leave, graphs = threading.Event(), threading.Event(), []
template = torch.fx.symbolic_trace(lambda x: x.sin() + 1)


def parked(graph, inputs):
    inside.set()
    assert leave.wait(60)
    return graph.forward


def counting(graph, inputs):
    graphs.append(graph)
    return graph.forward


def compiles(module):
    graphs.clear()
    torch.compile(module, backend=counting)(torch.ones(1))
    return bool(graphs)


other = ThreadPoolExecutor(1).submit(torch.compile(lambda x: x * 2, backend=parked), torch.ones(1))
assert inside.wait(60)
during = copy.deepcopy(template)
leave.set()
other.result(60)
outcome = {"copied during": compiles(during), "copied after": compiles(copy.deepcopy(template))}
assert all(outcome.values()), f"was it compiled? {outcome}"
