"""Main seeds, reseeds and restores; a long-lived pool does the drawing."""

from concurrent.futures import ThreadPoolExecutor

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


pool = ThreadPoolExecutor(1)
pool.submit(draw).result()
for seed in (0, 1, 0):
    torch.manual_seed(seed)
    assert [pool.submit(draw).result(), draw()] == stream(seed, 2)
state = torch.get_rng_state()
a = pool.submit(draw).result()
torch.set_rng_state(state.clone())
assert pool.submit(draw).result() == a
