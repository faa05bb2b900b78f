"""A backward pass runs without compiled autograd while another thread compiles.

Expected: a backward pass under compiled autograd is captured.

Got: it runs in eager mode, and nothing warns.

Cause: AOTAutograd turns compiled autograd off while it traces, and that switch is process-wide.

Fix: make the switch that AOTAutograd uses thread-local.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
inside, leave, captured = threading.Event(), threading.Event(), []


@torch.compiler.allow_in_graph
def pause(x):  # parks the compile in AOTAutograd, which turns compiled autograd off for every thread
    if isinstance(x, FunctionalTensor):
        inside.set()
        assert leave.wait(60)
    return x + 1


with torch._dynamo.compiled_autograd._enable(lambda graph: captured.append(graph) or graph):
    other = ThreadPoolExecutor(1).submit(
        torch.compile(lambda x: pause(x), backend="aot_eager"), torch.ones(1)
    )
    assert inside.wait(60)
    torch.ones(2, requires_grad=True).sin().sum().backward()
    leave.set()
    other.result(60)
assert captured, "the backward ran without compiled autograd"
