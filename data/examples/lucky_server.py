"""A warm server meets one new shape. It nearly always passes, and is not safe on torch 2.11."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

score = torch.compile(lambda x: x.sin() + 1, backend="aot_eager")
score(torch.ones(2))
with ThreadPoolExecutor(2) as pool:
    requests = [pool.submit(score, torch.ones(3))]
    for _ in range(6):
        time.sleep(0.7)
        requests.append(pool.submit(score, torch.ones(2)))
for request in requests:
    request.result()
