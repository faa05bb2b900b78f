"""Beside an idle thread, nested, selective, early-stopped, reseeding and forking blocks match no checkpoint."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint


def draw():
    return torch.rand(1).item()


from torch.utils.checkpoint import create_selective_checkpoint_contexts as selective

threading.Thread(target=threading.Event().wait, daemon=True).start()


def d(x):
    return dropout(x, 0.3).sin()


def forking(x):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        x = d(x)
    return d(x)


def reseeding(x):
    x = d(x)
    torch.manual_seed(6)
    return d(x)


blocks = [
    lambda x: d(checkpoint(d, d(x), use_reentrant=False)),
    lambda x: d(x) + torch.rand(64),
    forking,
    reseeding,
]
forms = [
    dict(use_reentrant=True),
    dict(use_reentrant=False),
    dict(use_reentrant=False, context_fn=lambda: selective([torch.ops.aten.mm.default])),
]


def run(f):
    torch.manual_seed(0)
    x = torch.ones(64, requires_grad=True)
    y = f(f(x)).sum()
    between = draw()
    y.backward()
    return x.grad.tolist(), between, draw()


def all_forms():
    for f in blocks:
        for form in forms:
            assert run(lambda x: checkpoint(f, x, **form)) == run(f)


all_forms()
ThreadPoolExecutor(1).submit(all_forms).result()
