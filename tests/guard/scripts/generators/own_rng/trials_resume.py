"""Two trials resume at once, each with set_rng_state."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


step = threading.Barrier(2, timeout=5)


def trial(seed):
    torch.set_rng_state(torch.Generator().manual_seed(seed).get_state())
    step.wait()
    return [draw(), draw()]


with ThreadPoolExecutor(2) as pool:
    assert list(pool.map(trial, (1, 2))) == [stream(1, 2), stream(2, 2)]
