"""Checkpointed dropout gives wrong gradients, if another thread draws random numbers.

Expected: the recompute uses the forward pass's dropout mask, so here the gradient equals the output.

Got: it uses another mask, and about half of the gradient is wrong. Nothing raises. No compile is involved.

Cause: `checkpoint` saves the generator's state once, before the block, and restores it to recompute. That
replays the block's draws only if no other thread draws from the same generator during either pass. All
threads share the CPU's.

Fix: where another thread has moved the generator between two of a block's draws, note the state, and set it
again at that draw of the recompute.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.checkpoint import checkpoint

loader, passes = ThreadPoolExecutor(1), []


def block(x):
    passes.append(x)
    if len(passes) == 2:  # the loader gets a turn during the recompute
        loader.submit(torch.rand, 64).result(30)
    return torch.nn.functional.dropout(x)


x = torch.ones(64, requires_grad=True)
y = checkpoint(block, x, use_reentrant=False)
y.sum().backward()
assert torch.equal(x.grad, y), f"{(x.grad != y).sum()} of the gradient's 64 entries are wrong"
