"""Two TextIteratorStreamer requests with seeds overlap."""

import threading
from concurrent.futures import ThreadPoolExecutor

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


step = threading.Barrier(2, timeout=5)


def request(seed):
    torch.manual_seed(seed)
    step.wait()
    out = []
    on_thread(lambda: [(out.append(draw()), step.wait()) for _ in range(3)])
    return out


with ThreadPoolExecutor(2) as pool:
    assert list(pool.map(request, (1, 2))) == [stream(1, 3), stream(2, 3)]
