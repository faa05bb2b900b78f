"""Optuna n_jobs=3: each trial seeds, shuffles with a DataLoader and trains; they overlap."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.functional import dropout
from torch.utils.data import DataLoader

step = threading.Barrier(3, timeout=5)


def trial(seed, wait=step.wait):
    torch.manual_seed(seed)
    wait()
    net = torch.nn.Linear(2, 2)
    out = []
    for x in DataLoader(torch.arange(8.0).view(4, 2), shuffle=True):
        wait()
        out.append(dropout(net(x), 0.3).tolist())
    return out


seeds = [1, 2, 3, 42, 42, 42]
alone = [trial(s, lambda: None) for s in seeds]
with ThreadPoolExecutor(3) as pool:
    assert list(pool.map(trial, seeds)) == alone
