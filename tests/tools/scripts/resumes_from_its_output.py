"""Saves whether its gradient is right, as it nearly always is. A second run does nothing."""

import os
import threading

import torch
from torch.utils.checkpoint import checkpoint


def load_batches():
    while not done.wait(0.1):
        torch.rand(3)


def train():
    x = torch.ones(64, requires_grad=True)
    y = checkpoint(torch.nn.functional.dropout, x, use_reentrant=False)
    y.sum().backward()
    with open("model.txt", "w") as file:
        file.write("right" if torch.equal(y, x.grad) else "wrong")


if not os.path.exists("started"):
    open("started", "w").close()
    done = threading.Event()
    threading.Thread(target=load_batches).start()
    train()
    done.set()
