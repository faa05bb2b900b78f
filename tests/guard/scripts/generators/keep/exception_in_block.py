"""A block runs out of memory, in its forward or its recompute; the error is kept, and a pool draws next."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.checkpoint import checkpoint


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


pool, errors = ThreadPoolExecutor(1), []
pool.submit(draw).result()
for reentrant in (True, False):
    for fails_at in (1, 2):
        calls = []

        def f(x):
            calls.append(draw())
            if len(calls) == fails_at:
                raise MemoryError
            return x.sin()

        torch.manual_seed(0)
        try:
            checkpoint(f, torch.ones(3, requires_grad=True), use_reentrant=reentrant).sum().backward()
        except MemoryError as e:
            errors.append(e)
        assert [calls[0], pool.submit(draw).result(), draw()] == stream(0, 3), (reentrant, fails_at)
