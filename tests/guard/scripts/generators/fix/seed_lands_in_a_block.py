"""An evaluator seeds and ends in the middle of an unseeded trainer's forward, and again in its recompute."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint


def draw():
    return torch.rand(1).item()


step = threading.Barrier(2, timeout=5)
pool = ThreadPoolExecutor(1)


def evaluate(seed):
    step.wait()
    torch.manual_seed(seed)
    draw()
    step.wait()


futures = [pool.submit(evaluate, seed) for seed in (1, 2)]


def f(x):
    x = dropout(x, 0.3)
    step.wait()
    step.wait()
    return dropout(x, 0.3)


x = torch.ones(200, requires_grad=True)
y = checkpoint(f, x, use_reentrant=False)
y.sum().backward()
assert torch.allclose(x.grad, y)
