"""The evaluator seeds inside fork_rng, while the trainer on main draws."""

import threading

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


step, ev = threading.Barrier(2, timeout=5), []


def evaluate():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        ev.append(draw())
        step.wait()
        step.wait()
        ev.append(draw())


torch.manual_seed(0)
out = [draw()]
t = threading.Thread(target=evaluate)
t.start()
step.wait()
out.append(draw())
step.wait()
t.join()
assert out + [draw()] == stream(0, 3) and ev == stream(1, 2)
