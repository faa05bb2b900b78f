"""A Flask-style handler thread seeds, and hands the work to an engine thread through a queue."""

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


jobs, done = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: [done.put(f()) for f in iter(jobs.get, None)], daemon=True).start()


def ask(f):
    jobs.put(f)
    return done.get()


got = []


def handler():
    torch.manual_seed(3)
    got.append([ask(draw), ask(draw), draw()])


on_thread(handler)
on_thread(handler)
assert got == [stream(3, 3)] * 2
