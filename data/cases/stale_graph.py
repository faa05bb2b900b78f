"""Dropout stays on in eval mode for good, if another thread calls eval() during a compile.

Expected: once both threads are done, the compiled model equals the eager one. The call that overlapped eval()
may use either mode.

Got: every later call in eval mode applies dropout. Nothing raises or warns. The backend here only fixes the
moment of the call; Inductor leaves seconds for it. No second thread is needed: with `--one-thread`, the
backend calls eval() itself.

Cause: dynamo traces the frame and runs the backend, and only then builds its guards, reading each guarded
value again. So the graph that was traced with `training == True` is stored under the guard
`training == False`. Any guarded value does the same: a number, a function, a submodule, a list's length.

Fix: note each value as it is traced, and compare it when its guard is built. If one differs, trace again.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch

model, x = torch.nn.Sequential(torch.nn.Dropout(0.5)), torch.ones(64)
other_thread = ThreadPoolExecutor(1)


def backend(graph, inputs):
    if "--one-thread" in sys.argv:
        model.eval()
    else:
        other_thread.submit(model.eval).result(30)
    return graph.forward


fast = torch.compile(lambda x: model(x), backend=backend)
fast(x)
assert not model.training
assert torch.equal(fast(x), model(x)), "dropout stays on in eval mode"
