"""Building a module with buffers raises, if another thread's export ends meanwhile.

Expected: the module is built.

Got: `RuntimeError: OrderedDict mutated during iteration`.

Cause: an export adds a global hook for the registration of buffers, and removes it at its end.
`register_buffer` on another thread may be looping over those hooks just then.

Fix: loop over a copy of the hooks.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
inside, leave = threading.Event(), threading.Event()
torch.nn.modules.module.register_module_buffer_registration_hook(lambda module, name, buffer: None)


class Model(torch.nn.Module):
    def forward(self, x):
        inside.set()
        assert leave.wait(60)
        return x + 1


def pause_in_hook(frame, event, arg):  # stands for a thread switch in the loop over the global hooks
    if (
        event == "call"
        and frame.f_back.f_code.co_name == "register_buffer"
        and frame.f_code.co_name == "<lambda>"
    ):
        leave.set()
        export.result(60)


export = ThreadPoolExecutor(1).submit(torch.export.export, Model(), (torch.ones(2),))
assert inside.wait(60)
sys.setprofile(pause_in_hook)
torch.nn.BatchNorm1d(2)
