"""Main has seeded; an engine thread that stays alive seeds for a request; main then draws plain torch's numbers."""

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
draw()
assert [ask(lambda: (torch.manual_seed(1), draw())[1]), draw()] == stream(1, 2)
