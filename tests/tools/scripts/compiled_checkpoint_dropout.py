"""Two trainers checkpoint dropout inside torch.compile. About one gradient in eight is wrong."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.checkpoint import checkpoint

step = torch.compile(
    lambda x: checkpoint(torch.nn.functional.dropout, x, use_reentrant=False), backend="aot_eager"
)
step(torch.ones(1, 1))


def train(worker):
    for _ in range(400):
        step(torch.ones(20000 + worker, requires_grad=True)).sum().backward()


with ThreadPoolExecutor(2) as pool:
    list(pool.map(train, range(2)))
