"""An unseeded request runs in the middle of a seeded one, on an executor."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


drew, served = threading.Event(), threading.Event()


def seeded():
    torch.manual_seed(1)
    a = draw()
    drew.set()
    served.wait()
    return [a, draw()]


with ThreadPoolExecutor(2) as pool:
    a = pool.submit(seeded)
    drew.wait()
    b = pool.submit(draw).result()
    served.set()
assert a.result() == stream(1, 2) and b not in a.result()
