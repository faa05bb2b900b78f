"""Two queue workers each serve a request with seed 42, one at a time; their later unseeded samples must differ."""

import queue
import threading

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


def worker():
    q, r = queue.Queue(), queue.Queue()
    threading.Thread(target=lambda: [r.put(f()) for f in iter(q.get, None)], daemon=True).start()
    return lambda f: (q.put(f), r.get())[1]


a, b = worker(), worker()
for w in (a, b):
    assert [w(lambda: (torch.manual_seed(42), draw())[1])] == stream(42, 1)
assert a(draw) != b(draw)
