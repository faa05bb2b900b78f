"""Pipeline style: two micro-batches go forward on a stage thread, and backward on main."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.checkpoint import checkpoint


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


stage = ThreadPoolExecutor(1)
torch.manual_seed(0)
xs = [torch.ones(1, requires_grad=True) for _ in range(2)]
ys = [stage.submit(checkpoint, lambda x: x * draw(), x, use_reentrant=False).result() for x in xs]
for y in ys:
    y.backward()
checkpoint(torch.sin, xs[0].detach().requires_grad_(), use_reentrant=True).backward()
assert [x.grad.item() for x in xs] + [stage.submit(draw).result()] == stream(0, 3)
