"""A custom op's fake implementation loses its context, if another thread runs one too.

Expected: `torch.library.get_ctx()` gives each fake implementation its own context.

Got: it gives None, and `new_dynamic_size` raises AttributeError.

Cause: the context is in the global `global_ctx_getter`, which each call sets and then restores. The call that
began first ends first here, and restores the value from before both.

Fix: make that global thread-local.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
inside, leave, sizing = threading.Event(), threading.Event(), []


@torch.library.custom_op("case::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


@positives.register_fake
def _(x):
    if threading.current_thread() is threading.main_thread():
        leave.set()  # the compile leaves its fake call, and puts back the context that it found
        sizing[0].result(60)
    elif not inside.is_set():
        inside.set()
        assert leave.wait(60)
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


fast = torch.compile(lambda x: positives(x), backend="eager", fullgraph=True)
sizing.append(ThreadPoolExecutor(1).submit(fast, torch.ones(2)))
assert inside.wait(60)
with FakeTensorMode(shape_env=ShapeEnv()):  # as a memory estimator does
    positives(torch.ones(2))
