"""Three trainers checkpoint a block with dropout. On plain torch it exits 0, with wrong gradients."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def train(_: int) -> None:
    block = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.Dropout(0.1))))
    optimiser = torch.optim.SGD(block.parameters(), 0.01)
    for _ in range(30):
        optimiser.zero_grad()
        checkpoint(block, torch.ones(128, 256), use_reentrant=False).square().mean().backward()
        optimiser.step()


with ThreadPoolExecutor(3) as pool:
    list(pool.map(train, range(3)))
