"""An object that outlives the modules' globals can still use its queue and its model as Python exits."""

import os
import queue
import sys

import torch


class Writer:
    def __init__(self):
        self.items = queue.Queue()
        self.model = torch.nn.Linear(1, 1)

    def __del__(self, leave=os._exit):
        self.items.put(self.model.weight)
        leave(0)


sys.writer = Writer()
sys.exit("the finalizer did not finish")
