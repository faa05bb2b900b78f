"""One worker checkpoints a compiled drop-path. The C++ wrapper's bernoulli_ skips the dispatcher."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.checkpoint import checkpoint

fast = torch.compile(lambda x: x * x.new_empty(x.shape).bernoulli_(0.5), options={"cpp_wrapper": True})


def train():
    x = torch.ones(64, requires_grad=True)
    y = checkpoint(fast, x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y)


ThreadPoolExecutor(1).submit(train).result()
