"""A prefetch thread augments during every forward and recompute, and the gradients are right."""

import contextlib
import threading

import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint


def draw():
    """More each time, or the recompute would happen to repeat this thread's draws too."""
    return torch.rand(len(seen) + 1).tolist()


step, seen = threading.Barrier(2, timeout=5), []


def prefetch():
    with contextlib.suppress(threading.BrokenBarrierError):
        while True:
            step.wait()
            seen.append(draw())
            step.wait()


def meanwhile():
    step.wait()
    step.wait()


def f(x):
    meanwhile()
    x = dropout(x, 0.3)
    meanwhile()
    return dropout(x, 0.3)


torch.manual_seed(0)
threading.Thread(target=prefetch, daemon=True).start()
for reentrant in (True, False) * 2:
    x = torch.ones(200, requires_grad=True)
    y = checkpoint(f, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.allclose(x.grad, y)
assert len(seen) == 16
