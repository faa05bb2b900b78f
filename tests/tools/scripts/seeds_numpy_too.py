"""Each trainer seeds torch and NumPy, as set_seed helpers do, and augments its data with NumPy."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

step = torch.compile(lambda x: torch.nn.functional.dropout(x).sum(), backend="aot_eager", dynamic=False)
step(torch.ones(1, 1))


def train(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    for size in (4, 4, 5 + seed, 4, 4, 7 + seed, 4, 4):
        step(torch.from_numpy(np.random.rand(size)))
        time.sleep(0.05)


with ThreadPoolExecutor(2) as pool:
    list(pool.map(train, range(2)))
