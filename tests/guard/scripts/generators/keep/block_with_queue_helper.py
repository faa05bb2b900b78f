"""A block sends its dropout to a stage thread through a queue."""

import queue
import threading

import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

jobs, done = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: [done.put(f()) for f in iter(jobs.get, None)], daemon=True).start()


def ask(f):
    jobs.put(f)
    return done.get()


x = torch.ones(200, requires_grad=True)
y = checkpoint(lambda x: ask(lambda: dropout(x, 0.5)), x, use_reentrant=True)
y.sum().backward()
assert torch.allclose(x.grad, y)
