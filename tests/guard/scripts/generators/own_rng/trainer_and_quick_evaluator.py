"""The seeded evaluator, which nobody waits for, happens to fit between two of the trainer's draws."""

import threading

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


import time

torch.manual_seed(0)
out = [draw()]
threading.Thread(target=lambda: (torch.manual_seed(1), draw())).start()
time.sleep(0.3)  # a long step
assert out + [draw()] == stream(0, 2)
