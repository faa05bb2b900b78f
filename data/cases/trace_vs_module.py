"""Calling any module raises NameError while another thread is in symbolic_trace.

Expected: a module that has nothing to do with the trace runs as usual, compiled or not.

Got: `NameError: module is not installed as a submodule`.

Cause: `Tracer.trace` replaces `nn.Module.__call__` and `__getattr__` for the whole process, so every thread's
module calls go to the tracer.

Fix: have the replacements call the original methods on any thread that takes no part in the trace.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

inside, leave = threading.Event(), threading.Event()
layer, x = torch.nn.Linear(2, 2), torch.ones(2)
expected = layer(x)


def traced(x):
    inside.set()
    assert leave.wait(60)
    return x + 1


trace = ThreadPoolExecutor(1).submit(torch.fx.symbolic_trace, traced)
assert inside.wait(60)
try:
    assert torch.equal(layer(x), expected)
finally:
    leave.set()
trace.result(60)
