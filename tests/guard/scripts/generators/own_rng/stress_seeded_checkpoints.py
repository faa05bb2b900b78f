"""Free-running seeded trials with checkpointed dropout equal their lone runs."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint


def trial(seed):
    torch.manual_seed(seed)
    out = []
    for i in range(40):
        x = torch.ones(20000, requires_grad=True)
        checkpoint(lambda x: dropout(dropout(x, 0.2), 0.2), x, use_reentrant=bool(i % 2)).sum().backward()
        out.append(x.grad[:64].tolist())
    return out


alone = [trial(s) for s in range(8)]
sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(4) as pool:
    assert list(pool.map(trial, range(8))) == alone
