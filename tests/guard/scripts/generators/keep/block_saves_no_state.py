"""Only the augmentation thread draws, beside blocks with preserve_rng_state=False or under no_grad."""

import queue
import threading

import torch
from torch.utils.checkpoint import checkpoint


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


jobs, done = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: [done.put(f()) for f in iter(jobs.get, None)], daemon=True).start()


def ask(f):
    jobs.put(f)
    return done.get()


seen = []


def f(x):
    seen.append(ask(draw))
    return x.sin()


torch.manual_seed(0)
x = torch.ones(1, requires_grad=True)
checkpoint(f, x, use_reentrant=False, preserve_rng_state=False).backward()
with torch.no_grad():
    checkpoint(f, x, use_reentrant=False)
assert seen == stream(0, 3)
