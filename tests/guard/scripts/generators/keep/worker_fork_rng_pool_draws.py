"""A request seeds inside fork_rng, and a pool and a queue's engine draw for it."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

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


pool = ThreadPoolExecutor(1)
pool.submit(draw).result()


def request():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        return [pool.submit(draw).result(), ask(draw), draw()]


torch.manual_seed(0)
assert ThreadPoolExecutor(1).submit(request).result() == stream(3, 3)
assert [ask(draw), draw()] == stream(0, 2)
