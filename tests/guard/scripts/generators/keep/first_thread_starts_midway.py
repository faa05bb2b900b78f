"""The process's first thread (tqdm's monitor, say) starts between two dropouts of a block."""

import threading

import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

idle = threading.Thread(target=threading.Event().wait, daemon=True)


def f(x):
    x = dropout(x, 0.3)
    if not idle.ident:
        idle.start()
    return dropout(x, 0.3)


x = torch.ones(200, requires_grad=True)
y = checkpoint(f, checkpoint(dropout, x, 0.3, use_reentrant=False), use_reentrant=False)
y.sum().backward()
assert torch.allclose(x.grad, y)
