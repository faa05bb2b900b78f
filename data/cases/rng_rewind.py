"""A thread draws the same random numbers twice, if another thread compiles meanwhile.

Expected: a loader thread gets new numbers each time, from torch and from Python's `random`.

Got: after the compile, it gets the numbers that it drew during the compile again.

Cause: to hide its own draws, a compile saves the state of each global generator, and writes it back at its
end. That also undoes every other thread's draws.

Fix: let a compile draw from a private copy of each generator, and never write to the shared one.
"""

import random
from concurrent.futures import ThreadPoolExecutor

import torch

loader, draws = ThreadPoolExecutor(1), []


def draw():
    draws.append({"torch": torch.rand(2).tolist(), "random": random.random()})


def backend(graph, inputs):  # stands for a compile that takes a while
    loader.submit(draw).result(30)
    return graph.forward


loader.submit(draw).result(30)
torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
loader.submit(draw).result(30)
during, after = draws[-2:]
repeated = [name for name in after if after[name] == during[name]]
assert not repeated, f"the loader drew the same numbers twice from {repeated}"
