"""A pool is handed a compiled module of torch's own, so no worker has a frame of this file."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

model = torch.compile(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()), backend="aot_eager")
model(torch.ones(2, 8))
with ThreadPoolExecutor(3) as pool:
    futures = [pool.submit(model, torch.ones(2, 3, 8))]
    for _ in range(20):
        time.sleep(0.25)
        futures.append(pool.submit(model, torch.ones(2, 8)))
for future in futures:
    future.result()
