"""An export undoes another thread's change to a list or a dict of the model.

Expected: the change is still there after the export.

Got: the list has its old contents again.

Cause: to undo what `forward` assigns, an export copies the attributes of every submodule, and writes those
copies back at its end.

Fix: trace a copy of the module tree and its containers, so that nothing needs to be written back.
"""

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
