"""The block draws nothing on the CPU, as on any GPU run; the seeded augmentation must be reproducible."""

import threading

import torch
from torch.utils.checkpoint import checkpoint


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


step, seen = threading.Barrier(2, timeout=5), []


def prefetch():
    torch.manual_seed(0)
    for _ in range(4):
        step.wait()
        seen.append(draw())
        step.wait()


def f(x):
    step.wait()
    step.wait()
    return x.sin()


threading.Thread(target=prefetch).start()
for reentrant in (True, False):
    checkpoint(f, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
assert seen == stream(0, 4)
