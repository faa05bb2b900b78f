"""A worker's module call is traced, however long the list that holds the proxy."""

import queue
import threading

import torch

jobs, answers = queue.SimpleQueue(), queue.SimpleQueue()


def work():
    module, items = jobs.get()
    answers.put(module(items))


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def forward(self, items):
        return items[0] * (self.weight * 2)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = Head()

    def forward(self, x):
        jobs.put((self.head, [x] + [None] * 40))
        return answers.get(timeout=20)


threading.Thread(target=work, daemon=True).start()
model = Model()
graph = torch.fx.symbolic_trace(model)
model.head.weight.data.fill_(5)
assert graph(torch.ones(2)).tolist() == [10, 10]
