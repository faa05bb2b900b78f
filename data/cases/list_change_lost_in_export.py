"""A change in place to a model's list must outlast another thread's export of that model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
inside, leave = threading.Event(), threading.Event()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = [1.0]

    def forward(self, x):
        inside.set()
        leave.wait(2)  # under the guard the change waits for this export, so this wait times out
        return x * self.scales[0]


model = Model()
export = ThreadPoolExecutor(1).submit(torch.export.export, model, (torch.ones(2),))
assert inside.wait(60)
model.scales[0] = 2.0
leave.set()
export.result(60)
assert model.scales == [2.0], "the export undid the change"
