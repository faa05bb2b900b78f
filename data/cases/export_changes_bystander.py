"""An export turns off cuDNN and oneDNN for every thread, which changes their speed and their numbers.

Expected: an eager convolution uses the same kernel, and gives the same bits, during another thread's export.

Got: both backends are off meanwhile, so it runs on a fallback kernel that can round differently.

Cause: an export turns the process-wide switches of cuDNN, oneDNN and NNPACK off while it traces.

Fix: give those switches a thread-local override, and have export use that.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
inside, leave = threading.Event(), threading.Event()


class Model(torch.nn.Module):
    def forward(self, x):
        inside.set()
        assert leave.wait(60)
        return x + 1


torch.manual_seed(0)
conv, image = torch.nn.Conv2d(16, 16, 3), torch.randn(4, 16, 32, 32)


def observe():
    backends = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
    return conv(image).double().sum().item(), backends


before = observe()
export = ThreadPoolExecutor(1).submit(torch.export.export, Model(), (torch.ones(2),))
assert inside.wait(60)
during = observe()
leave.set()
export.result(60)
assert before == during, f"the sum and the two switches were {before}, and then {during}"
