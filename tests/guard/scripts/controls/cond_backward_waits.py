"""A warmed-up eager training step through torch.cond must not wait for another thread's compile."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
inside, leave = threading.Event(), threading.Event()


def sine(x):
    return x.sin()


def cosine(x):
    return x.cos()


def train_step():
    x = torch.ones(2, requires_grad=True)
    torch.cond(x.sum() > 0, sine, cosine, (x,)).sum().backward()
    return x.grad


def parked(graph, inputs):
    inside.set()
    assert leave.wait(60)
    return graph.forward


expected, _ = train_step(), train_step()
other = ThreadPoolExecutor(1).submit(torch.compile(lambda x: x * 2, backend=parked), torch.ones(1))
assert inside.wait(60)
step = ThreadPoolExecutor(1).submit(train_step)
finished = bool(wait([step], timeout=10).done)
leave.set()
other.result(60)
assert torch.equal(step.result(60), expected)
assert finished, "the warm step waited for the compile"
