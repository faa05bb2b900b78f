"""DeepSpeed-style checkpointing with get_rng_state and set_rng_state, beside a prefetch thread."""

import threading

import torch
from torch.nn.functional import dropout


def draw():
    """More each time, or the recompute would happen to repeat this thread's draws too."""
    return torch.rand(len(seen) + 1).tolist()


step, seen = threading.Barrier(2, timeout=5), []


def prefetch():
    for _ in range(2):
        step.wait()
        seen.append(draw())
        step.wait()


def f(x):
    step.wait()
    step.wait()
    return dropout(x, 0.3)


class Checkpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.state = torch.get_rng_state()
        return f(x)

    @staticmethod
    def backward(ctx, g):
        now = torch.get_rng_state()
        torch.set_rng_state(ctx.state)
        g = f(g)
        torch.set_rng_state(now)
        return g


threading.Thread(target=prefetch).start()
x = torch.ones(200, requires_grad=True)
y = Checkpoint.apply(x)
y.sum().backward()
assert torch.allclose(x.grad, y) and len(seen) == 2
