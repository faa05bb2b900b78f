"""checkpoint's recompute must use the forward's dropout mask, even if another thread draws meanwhile."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.checkpoint import checkpoint

other, calls = ThreadPoolExecutor(1), []


def block(x):
    calls.append(1)
    if len(calls) == 2:  # in the recompute, another trainer's dropout gets a turn
        other.submit(lambda: torch.nn.functional.dropout(torch.ones(64))).result(30)
    return torch.nn.functional.dropout(x)


torch.manual_seed(0)
x = torch.ones(64, requires_grad=True)
y = checkpoint(block, x, use_reentrant=False)
y.sum().backward()
print("wrong gradient entries:", (x.grad != y).sum().item(), "of 64")
assert torch.equal(x.grad, y.detach())
