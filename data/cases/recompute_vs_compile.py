"""A checkpointed compiled block gives a wrong gradient, if another thread brings a new shape.

Expected: the recompute runs the graph that the forward pass ran, and the gradient equals the eager one.

Got: it runs the newer, dynamic graph. Here the two graphs save tensors of the same shapes, so the gradient is
silently wrong. Where the shapes differ, `checkpoint` raises CheckpointError. No second thread is needed: with
`--one-thread`, the new shape comes on the same thread.

Cause: dynamo first tries the graph that was compiled or used last. A non-reentrant checkpoint pairs the
tensors that its two passes save by their position alone.

Fix: have the recompute use the forward pass's graph. Failing that, keep a function's graphs in a fixed order,
with new ones last, while a checkpoint awaits its backward pass.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import checkpoint

weight, other_thread = torch.linspace(-1, 1, 64).view(8, 8), ThreadPoolExecutor(1)


def block(x):
    if statically_known_true(len(x) % 4 == 0):  # the same values in another layout, as a compiler may choose
        return (weight.T @ x.T).sin().T
    return (x @ weight).sin()


fast = torch.compile(block, backend="aot_eager")
x, shorter = torch.ones(8, 8, requires_grad=True), torch.ones(6, 8, requires_grad=True)
loss = checkpoint(fast, x, use_reentrant=False).sum()
if "--one-thread" in sys.argv:
    fast(shorter)
else:
    other_thread.submit(fast, shorter).result(60)
[got], [expected] = torch.autograd.grad(loss, x), torch.autograd.grad(block(x).sum(), x)
assert torch.allclose(got, expected, atol=1e-4), "the recompute gave a wrong gradient"
