"""Two ensemble members seed, then train on batches that main puts in their queues."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


feeds, step = [queue.Queue(), queue.Queue()], threading.Barrier(2, timeout=5)
for feed in feeds:
    feed.put(0)
    feed.put(1)
    feed.put(None)


def member(seed):
    torch.manual_seed(seed)
    step.wait()
    return [(draw(), step.wait())[0] for _ in iter(feeds[seed].get, None)]


with ThreadPoolExecutor(2) as pool:
    assert list(pool.map(member, (0, 1))) == [stream(0, 2), stream(1, 2)]
