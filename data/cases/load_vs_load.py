"""torch.export.load raises if another thread is loading too.

Expected: two threads can each load a saved program.

Got: `AssertionError: _CURRENT_DESERIALIZER is already set`.

Cause: the loader keeps its deserializer in a global, and asserts that there is none yet.

Fix: keep it in a `ContextVar`.
"""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

x, saved, other_thread = torch.ones(2), io.BytesIO(), ThreadPoolExecutor(1)
torch.export.save(torch.export.export(torch.nn.Tanh(), (x,)), saved)
other_loads = []


def load():
    return torch.export.load(io.BytesIO(saved.getvalue()))


def switch_threads(frame, event, arg):  # stands for a thread switch in the middle of a load
    if event == "call" and frame.f_code.co_name == "deserialize_graph":
        sys.setprofile(None)
        other_loads.append(other_thread.submit(load))
        other_loads[0].exception(60)


sys.setprofile(switch_threads)
for program in (load(), other_loads[0].result()):
    assert torch.equal(program.module()(x), x.tanh())
