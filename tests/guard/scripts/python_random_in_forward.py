"""An idle thread must not change what compiled code draws from Python's generator."""

import random
import threading

import torch


def forward(x):
    return x * random.random() + random.sample(range(9), 2)[0]


def seeded_run():
    torch.compiler.reset()
    random.seed(0)
    fast = torch.compile(forward, backend="eager")
    return [fast(torch.ones(1)).item() for _ in range(2)], random.random()


alone = seeded_run()
threading.Thread(target=threading.Event().wait, daemon=True).start()
assert seeded_run() == alone
