"""Another thread's compiled call lets CUDA graphs overwrite outputs that are still in use.

Expected: between two graphs of one call, the CUDA graph trees may not start a new step and reuse the first
graph's outputs.

Got: they may. The script runs only that decision, so it needs no GPU. We have not seen the overwrite on one.

Cause: a new step begins at every compiled call, and one counter, `GenerationTracker.generation`, counts the
calls of all threads.

Fix: keep that counter, and the one of `cudagraph_mark_step_begin`, for each thread, as the trees already are.
"""

import threading

import torch
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

manager = object.__new__(CUDAGraphTreeManager)
manager.running_forwards_with_pending_backwards = False
other, may_reuse = torch.compile(lambda x: x + 1, backend="eager"), []
other(torch.ones(1))


@torch.compiler.disable
def between_two_graphs():
    manager.update_generation()
    caller = threading.Thread(target=other, args=(torch.ones(1),))
    caller.start()
    caller.join(30)
    may_reuse.append(manager.can_start_new_generation())


torch.compile(lambda x: (between_two_graphs(), x * 2)[1], backend="eager")(torch.ones(1))
assert may_reuse == [False], "another thread's call has ended this step"
