"""A model answers with a FakeTensor while another thread exports it.

Expected: a request to the model gets a real tensor, even if it has to wait for the export.

Got: a FakeTensor, which has no values. A `state_dict()` that is taken then holds fake weights too.

Cause: an export puts fake tensors in the place of the parameters of the user's own model, for as long as it
traces.

Fix: trace a shallow copy of the module tree, so that the user's model is never changed.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

inside, leave = threading.Event(), threading.Event()


class Model(torch.nn.Linear):
    def forward(self, x):
        if x is not request:
            inside.set()
            leave.wait(2)  # times out if the request waits for the export
        return super().forward(x)


model, request = Model(2, 2), torch.ones(2)
export = ThreadPoolExecutor(1).submit(torch.export.export, model, (torch.ones(2),))
assert inside.wait(60)
answer = model(request)
leave.set()
export.result(60)
assert type(answer) is torch.Tensor, f"the model's answer is a {type(answer).__name__}"
