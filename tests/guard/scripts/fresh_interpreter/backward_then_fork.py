"""On a CUDA build with no GPU, an eager job that ran a backward can fork a child that runs one too."""

import multiprocessing
import sys

import torch


def step():
    torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()


step()
child = multiprocessing.get_context("fork").Process(target=step, daemon=True)
child.start()
child.join(30)
sys.exit(child.exitcode != 0)
