"""Main reseeds with one seed and runs two deep forwards before one backward, beside a free-running prefetcher."""

import sys
import threading

import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

stop = threading.Event()
sys.setswitchinterval(1e-5)


def prefetch():
    while not stop.wait(1e-4):
        torch.rand(7)


t = threading.Thread(target=prefetch, daemon=True)
t.start()
for reseed in (False, True):
    wrong = 0
    for i in range(60):
        pairs = []
        for _ in range(2):
            if reseed:
                torch.manual_seed(0)
            y = x = torch.ones(2000, requires_grad=True)
            for _ in range(4):
                y = checkpoint(lambda x: dropout(dropout(x, 0.1), 0.1), y, use_reentrant=bool(i % 2))
            pairs.append((x, y))
        sum(y.sum() for _, y in pairs).backward()
        wrong += sum(not torch.allclose(x.grad, y) for x, y in pairs)
    assert not wrong, f"{wrong} of 120 gradients are wrong"
stop.set()
t.join()
