"""A seeded trainer on main overlaps an evaluator thread that seeds."""

import threading

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


step, ev = threading.Barrier(2, timeout=5), []


def evaluate():
    torch.manual_seed(1)
    for _ in range(2):
        ev.append(draw())
        step.wait()
        step.wait()


torch.manual_seed(0)
out = [draw()]
t = threading.Thread(target=evaluate)
t.start()
for _ in range(2):
    step.wait()
    out.append(draw())
    step.wait()
t.join()
assert out + [draw()] == stream(0, 4) and ev == stream(1, 2)
