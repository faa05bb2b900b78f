"""A search in which each trial seeds torch and trains, three at a time."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

data = torch.linspace(-1, 1, 512).view(64, 8)


def trial(rate):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.Linear(32, 1))
    run, optimizer = torch.compile(net, backend="aot_eager"), torch.optim.SGD(net.parameters(), rate)
    for _ in range(20):
        optimizer.zero_grad()
        loss = (run(data) - data[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


with ThreadPoolExecutor(3) as pool:
    print(list(pool.map(trial, (0.01, 0.03, 0.05))))
