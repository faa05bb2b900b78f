"""Beside a thread that draws, each kind of checkpoint prints whether the job was let go on with its gradient."""

import threading

import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint


class HandWritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.state = torch.get_rng_state()
        return dropout(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.random.fork_rng():
            torch.set_rng_state(ctx.state)
            return dropout(gradient)


KINDS = {
    "plain": lambda x: checkpoint(dropout, x, use_reentrant=False),
    "faint": lambda x: checkpoint(lambda x: x + 0.001 * dropout(x), x, use_reentrant=True),
    "indices": lambda x: checkpoint(lambda x: x[torch.randint(64, [64])], x, use_reentrant=False),
    "hand-written": HandWritten.apply,
}
done = threading.Event()


def draw():
    while not done.wait(0.02):
        torch.rand(3)


threading.Thread(target=draw).start()
for name, block in KINDS.items():
    x = torch.ones(64, requires_grad=True)
    try:
        y = block(x)
        y.backward(torch.ones(64))
        print(name, "went on")
    except RuntimeError as error:
        print(name, "was stopped" if "fxlab check stops" in str(error) else error)
done.set()
