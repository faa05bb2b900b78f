"""Printing a tensor breaks an export on another thread.

Expected: the exported program doubles its input and adds one.

Got: the export misses the operations that ran during the print, and raises about a fake tensor among its
constants.

Cause: `repr(tensor)` sets all dispatch modes aside for a moment. Export keeps its tracing mode in the global
`_mode_stack_state_for_pre_dispatch`, so the printing thread takes it away.

Fix: make that stack thread-local, as the other stacks of modes are.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
exporting, printing, traced, printed = (threading.Event() for _ in range(4))


class Model(torch.nn.Module):
    def forward(self, x):
        exporting.set()
        assert printing.wait(60)
        x = x.clone()
        x.mul_(2)
        traced.set()
        assert printed.wait(60)
        return x + 1


def pause_in_repr(frame, event, arg):  # stands for a thread switch in the middle of repr(tensor)
    if event == "call" and frame.f_code.co_name == "_str_intern":
        printing.set()
        assert traced.wait(30)


export = ThreadPoolExecutor(1).submit(torch.export.export, Model(), (torch.ones(2),))
assert exporting.wait(60)
sys.setprofile(pause_in_repr)
print("loss", torch.ones(1))
sys.setprofile(None)
printed.set()
program = export.result(60)
assert program.module()(torch.ones(2)).tolist() == [3, 3]
