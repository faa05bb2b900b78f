"""torch.compile keeps a training graph for eval mode, if another thread calls eval() during the compile.

Versions: torch 2.11.0, 2.13.0 and 2.16.0, on Linux and a CPU, with default settings. The backend below only
fixes the moment of the call; Inductor leaves seconds for it.

Expected: once both threads are done, the compiled model equals the eager one, so evaluation has no dropout.
The call that overlapped eval() may use either mode.

Got: every later call in eval mode applies dropout, for the rest of the process. Nothing raises or warns.

Cause: `_compile` in torch/_dynamo/convert_frame.py traces the frame and runs the backend, and only then calls
`build_guards`. `GuardBuilder.get` in torch/_dynamo/guards.py reads each guarded value again at that time. So
the graph that was traced with `training == True` is stored under the guard `training == False`. Any guarded
value does the same: a number, a function, a submodule, a list's length. Building the guards from the values
that were traced, or tracing again when they differ, would fix it.
"""

from concurrent.futures import ThreadPoolExecutor

import torch

model, x = torch.nn.Sequential(torch.nn.Dropout(0.5)), torch.ones(64)
other_thread = ThreadPoolExecutor(1)


def backend(graph, inputs):
    other_thread.submit(model.eval).result(30)
    return graph.forward


fast = torch.compile(lambda x: model(x), backend=backend)
fast(x)
assert not model.training
assert torch.equal(fast(x), model(x)), "dropout stays on in eval mode"
