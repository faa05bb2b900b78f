"""A handler thread seeds, and hands the work to an engine through a SimpleQueue."""

import queue
import threading

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


def on_thread(f):
    t = threading.Thread(target=f)
    t.start()
    t.join()


q, r, got = queue.SimpleQueue(), queue.SimpleQueue(), []
threading.Thread(target=lambda: [r.put(f()) for f in iter(q.get, None)], daemon=True).start()


def handler():
    torch.manual_seed(3)
    q.put(draw)
    got.append([r.get(), draw()])


on_thread(handler)
on_thread(handler)
assert got == [stream(3, 2)] * 2
