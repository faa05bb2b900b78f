"""One trainer checkpoints a dropout block while a prefetch thread adds noise to batches."""

import queue
import threading

import torch
from torch.utils.checkpoint import checkpoint

batches, STEPS = queue.Queue(2), 200


def prefetch():
    for _ in range(STEPS):
        batches.put(torch.stack([torch.ones(512) + 0.01 * torch.randn(512) for _ in range(64)]))


loader = threading.Thread(target=prefetch)
loader.start()
weight, wrong = torch.eye(512), 0


def block(x):
    return torch.nn.functional.dropout(x @ weight)


for _ in range(STEPS):
    x = batches.get().requires_grad_()
    y = checkpoint(block, x, use_reentrant=False)
    y.sum().backward()
    wrong += not torch.equal(x.grad != 0, y != 0)  # the gradient must have the forward's mask
loader.join()
assert not wrong, f"{wrong} of {STEPS} steps had wrong gradients"
