"""Every request fails on a wrong shape, and nobody reads the futures."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

import fxlab.guard

fxlab.guard.install()
model = torch.compile(lambda x: x.sin() + 1, backend="aot_eager")
model(torch.ones(4))


def handle(x):
    return model(x) @ torch.ones(7)


with ThreadPoolExecutor(2) as pool:
    pool.submit(handle, torch.ones(4, 4))
    for _ in range(6):
        time.sleep(0.4)
        pool.submit(handle, torch.ones(4))
