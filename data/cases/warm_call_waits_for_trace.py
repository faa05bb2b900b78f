"""A warm compiled call that uses math.sqrt must not wait for another thread's symbolic_trace."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
inside, leave = threading.Event(), threading.Event()


def traced(x):
    inside.set()
    assert leave.wait(60)
    return x


scale, x = torch.compile(lambda x: x / math.sqrt(x.shape[-1]), backend="eager"), torch.ones(4)
scale(x)
trace = ThreadPoolExecutor(1).submit(torch.fx.symbolic_trace, traced)
assert inside.wait(60)
call = ThreadPoolExecutor(1).submit(scale, x)
finished = bool(wait([call], timeout=4).done)
leave.set()
trace.result(60)
assert call.result(60).tolist() == [0.5] * 4
assert finished, "the warm call waited for the trace"
