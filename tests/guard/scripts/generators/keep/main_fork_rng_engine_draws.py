"""A test seeds inside fork_rng on main, and an engine thread draws."""

import queue
import threading

import torch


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


torch.manual_seed(0)
with torch.random.fork_rng(devices=[]):
    torch.manual_seed(1)
    assert [ask(draw), draw()] == stream(1, 2)
assert [ask(draw), draw()] == stream(0, 2)
