"""A logging thread reads initial_seed() during a block; the trainer keeps plain torch's numbers."""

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


def f(x):
    ask(torch.initial_seed)
    return x * draw()


torch.manual_seed(0)
x = torch.ones(1, requires_grad=True)
checkpoint(f, x, use_reentrant=False).backward()
assert [x.grad.item(), draw()] == stream(0, 2)
