"""Replicas get the same weights from the same seed. Their unseeded threads must still draw different numbers."""

import threading

import torch

draws, threads, ready = [], [], threading.Barrier(3)


def train(model):
    ready.wait(20)
    draws.append(tuple(torch.rand(3).tolist()))


for _ in range(3):
    torch.manual_seed(0)
    threads.append(threading.Thread(target=train, args=(torch.nn.Linear(2, 2),)))
    threads[-1].start()
for thread in threads:
    thread.join()
assert len(set(draws)) == 3, draws
