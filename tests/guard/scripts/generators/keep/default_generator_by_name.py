"""After a joined thread that seeds, main seeds only the CPU, through torch.default_generator."""

import threading

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


def on_thread(f):
    t = threading.Thread(target=f)
    t.start()
    t.join()


torch.manual_seed(0)
on_thread(lambda: torch.manual_seed(1))
torch.default_generator.manual_seed(2)
assert [draw()] == stream(2, 1)
