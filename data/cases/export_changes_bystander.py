"""An eager convolution must use the same kernel while another thread exports."""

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
print(before, during)
assert before == during
