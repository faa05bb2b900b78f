"""HF TextIteratorStreamer: a request thread seeds, and starts a thread that generates."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


torch.manual_seed(0)


def request(seed):
    torch.manual_seed(seed)
    tokens = queue.Queue()
    t = threading.Thread(target=lambda: [tokens.put(draw()) for _ in range(3)])
    t.start()
    out = [tokens.get() for _ in range(3)]
    t.join()
    return out + [draw()]


with ThreadPoolExecutor(2) as pool:
    for seed in (1, 2, 1):
        assert pool.submit(request, seed).result() == stream(seed, 4)
