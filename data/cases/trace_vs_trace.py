"""Two FX traces that overlap raise, and leave nn.Module patched for good.

Expected: each thread gets its graph, and `nn.Module.__call__` is torch's own again afterwards.

Got: `AssertionError: CURRENT_PATCHER is None in finally block`, and the first trace's patches stay. An eager
`torch.cond` traces its backward pass on every step, so it raises the same beside another thread's compile.

Cause: each trace saves the global `CURRENT_PATCHER`, and restores it at its end. If the trace that began
first also ends first, it undoes the other trace's patches in place of its own.

Fix: keep the patcher in a local variable, and let only one trace patch at a time, under the lock that
compiles already take.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.fx.experimental.proxy_tensor import make_fx

first_inside, second_inside, first_done = (threading.Event() for _ in range(3))
x, module_call, pool = torch.ones(2), torch.nn.Module.__call__, ThreadPoolExecutor(2)


def first(x):
    first_inside.set()
    second_inside.wait(2)  # times out if traces take turns
    return x.sin()


def second(x):
    second_inside.set()
    assert first_done.wait(60)
    return x.cos()


make_fx(lambda x: x + 1)(x)  # finishes the lazy imports
first_trace = pool.submit(make_fx(first), x)
assert first_inside.wait(60)
second_trace = pool.submit(make_fx(second), x)
first_trace.add_done_callback(lambda _: first_done.set())
graphs = first_trace.result(60), second_trace.result(60)
assert torch.nn.Module.__call__ is module_call, "nn.Module.__call__ stays patched"
assert torch.equal(graphs[0](x), x.sin()) and torch.equal(graphs[1](x), x.cos())
