"""Main seeds, waits for a job that seeds, then draws: the numbers of plain torch."""

from concurrent.futures import ThreadPoolExecutor

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


torch.manual_seed(0)
draw()
with ThreadPoolExecutor(1) as pool:
    a = pool.submit(lambda: (torch.manual_seed(1), draw())[1]).result()
    assert [a, draw()] == stream(1, 2)
