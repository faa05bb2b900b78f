"""The prefetch thread uses its own Generator, as torch advises; the seeded trainer keeps plain torch's numbers."""

import queue
import threading

import torch
from torch.utils.checkpoint import checkpoint


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


jobs, done = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: [done.put(f()) for f in iter(jobs.get, None)], daemon=True).start()


def ask(f):
    jobs.put(f)
    return done.get()


g = torch.Generator()


def f(x):
    ask(lambda: torch.rand(3, generator=g))
    return x * draw()


torch.manual_seed(0)
x = torch.ones(1, requires_grad=True)
checkpoint(f, x, use_reentrant=False).backward()
assert [x.grad.item(), draw()] == stream(0, 2)
