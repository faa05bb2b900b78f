"""A block runs dropout on a thread that it starts (as parallel_apply does), or on a pool."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint


def draw():
    return torch.rand(1).item()


def on_thread(f):
    t = threading.Thread(target=f)
    t.start()
    t.join()


pool = ThreadPoolExecutor(1)
pool.submit(draw).result()


def started(x):
    out = []
    on_thread(lambda: out.append(dropout(x, 0.5)))
    return dropout(out[0], 0.2)


for f in (started, lambda x: dropout(pool.submit(dropout, x, 0.5).result(), 0.2)):
    x = torch.ones(200, requires_grad=True)
    y = checkpoint(f, x, use_reentrant=True)
    y.sum().backward()
    assert torch.allclose(x.grad, y)
