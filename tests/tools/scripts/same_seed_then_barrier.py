"""Two workers set the same seed, meet, and then share one stream."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

step, ready = torch.compile(lambda x: x * 2, backend="eager"), threading.Barrier(2)
step(torch.ones(1, 1))


def train(worker):
    torch.manual_seed(42)
    ready.wait(60)
    for _ in range(200):
        step(torch.rand(2 + worker))


with ThreadPoolExecutor(2) as pool:
    list(pool.map(train, range(2)))
