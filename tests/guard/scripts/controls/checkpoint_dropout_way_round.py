"""Dropout that takes its mask from a seed survives checkpointing beside other threads' draws."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.checkpoint import checkpoint

other, calls = ThreadPoolExecutor(1), []


def dropout(x, p, generator):
    return x * torch.empty_like(x).bernoulli_(1 - p, generator=generator) / (1 - p)


def block(x, seed):
    generator = torch.Generator(x.device).manual_seed(seed)  # made again by the recompute
    calls.append(1)
    if len(calls) == 2:  # in the recompute, another trainer's dropout gets a turn
        other.submit(lambda: torch.nn.functional.dropout(torch.ones(64))).result(30)
    return dropout(x, 0.5, generator)


x = torch.ones(64, requires_grad=True)
y = checkpoint(block, x, int(torch.randint(2**62, ())), use_reentrant=False, preserve_rng_state=False)
y.sum().backward()
assert len(calls) == 2 and 0 < y.count_nonzero() < 64
assert torch.equal(x.grad, y.detach())
