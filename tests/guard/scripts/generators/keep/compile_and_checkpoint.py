"""Beside an idle thread, a checkpoint inside torch.compile and the reverse match eager mode."""

import threading

import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint


def draw():
    return torch.rand(1).item()


threading.Thread(target=threading.Event().wait, daemon=True).start()


def f(x):
    return dropout(x, 0.5).sin()


def run(f):
    torch.manual_seed(0)
    x = torch.ones(64, requires_grad=True)
    f(x).sum().backward()
    return x.grad.gt(0).tolist(), draw()


inner = torch.compile(f, backend="aot_eager")
outer = torch.compile(lambda x: checkpoint(f, x, use_reentrant=False), backend="aot_eager", fullgraph=True)
assert run(outer) == run(f)
for r in (False, True):
    assert run(lambda x: checkpoint(inner, x, use_reentrant=r)) == run(f)
