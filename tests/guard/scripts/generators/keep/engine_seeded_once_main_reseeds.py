"""An engine thread seeds once while it loads the model; later main seeds each request."""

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


ask(lambda: (torch.manual_seed(1234), draw()))
for seed in (5, 5):
    torch.manual_seed(seed)
    assert [ask(draw)] == stream(seed, 1)
