"""A compile turns anomaly mode on for every thread, which can freeze the process.

Expected: two calls of a function that is already compiled return while a third thread compiles.

Got: the process freezes. After ten seconds, this script prints each thread's stack and exits.

Cause: AOTAutograd traces under `detect_anomaly`, which is process-wide. Autograd then calls Python to record
a stack for each new node, also while it holds a parameter's lock. If Python switches to a thread that needs
the same parameter, that thread waits for the lock while it holds the GIL.

Fix: give AOTAutograd a thread-local way to record where each node came from, and leave anomaly mode off.
"""

import faulthandler
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
inside, leave, switch, done = (threading.Event() for _ in range(4))
weight, warm = torch.ones(2, requires_grad=True), torch.compile(lambda w: w.sin(), backend="aot_eager")


@torch.compiler.allow_in_graph
def pause(x):  # parks the compile in AOTAutograd, which turns anomaly mode on for every thread
    if isinstance(x, FunctionalTensor):
        inside.set()
        assert leave.wait(60)
    return x + 1


@torch.compiler.disable
def slow_format_stack(plain=torch.fx.traceback.format_stack):
    if inside.is_set() and not leave.is_set():
        switch.set()
        done.wait(0.5)  # lets go of the GIL, as the real one does when it reads a source file
    return plain()


def second():
    switch.wait(3)
    warm(weight)
    done.set()


warm(weight)
torch.fx.traceback.format_stack, pool = slow_format_stack, ThreadPoolExecutor(3)
compiling = pool.submit(torch.compile(lambda x: pause(x), backend="aot_eager"), torch.ones(1))
assert inside.wait(60)
faulthandler.dump_traceback_later(10, exit=True)  # the deadlock holds the GIL, so no Python timeout fires
[call.result(30) for call in [pool.submit(second), pool.submit(warm, weight)]]
faulthandler.cancel_dump_traceback_later()
leave.set()
compiling.result(60)
