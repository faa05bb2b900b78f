"""A worker compares models under the same noise, restoring one state again and again."""

from concurrent.futures import ThreadPoolExecutor

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


def compare():
    state, out = torch.get_rng_state(), [draw()]
    for _ in range(3):
        torch.set_rng_state(state)
        out.append(draw())
    return out


torch.manual_seed(0)
assert ThreadPoolExecutor(1).submit(compare).result() == stream(0, 1) * 4
