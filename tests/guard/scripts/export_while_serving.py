"""A model that one thread exports must give another thread real answers, or a clear error; never a FakeTensor."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

exporting, served = threading.Event(), threading.Event()


class Net(torch.nn.Linear):
    def forward(self, x):
        if threading.current_thread() is not threading.main_thread():
            exporting.set()
            served.wait(2)
        return super().forward(x)


net, x = Net(3, 3), torch.ones(3)
wanted, job = net(x), ThreadPoolExecutor(1).submit(torch.export.export, net, (x,))
assert exporting.wait(60)
try:
    answer = net(x)
    assert type(answer) is torch.Tensor and torch.equal(answer, wanted), type(answer)
except RuntimeError as error:
    assert "fxlab.guard" in str(error)
finally:
    served.set()
job.result(60)
