"""The trainer on main reseeds each epoch, while a seeded evaluator thread is still running."""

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
    ev.append(draw())
    step.wait()
    step.wait()
    ev.append(draw())


t = threading.Thread(target=evaluate)
t.start()
step.wait()
torch.manual_seed(2)
out = [draw()]
step.wait()
t.join()
assert out + [draw()] == stream(2, 2) and ev == stream(1, 2)
