"""A trainer keeps its best loss with min() while another thread exports a different model."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

model = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(8)])
job, best = ThreadPoolExecutor(1).submit(torch.export.export, model, (torch.ones(4),)), torch.tensor(1.0)
while not job.done():
    for loss in (torch.tensor(0.5), torch.tensor(float("nan"))):
        best = min(best, loss)  # an overflowed step never wins
    time.sleep(0.002)
job.result(60)
assert best == 0.5, f"best loss is {best}"
