"""torch.cuda.set_rng_state does nothing while another thread compiles.

Expected: the request reaches the device. Checkpointing relies on it to replay dropout on a GPU.

Got: it is dropped, and nothing raises. The script only watches for the request, so it needs no GPU. We have
not seen the wrong gradient on one.

Cause: AOTAutograd replaces `torch.cuda.set_rng_state` with a function that does nothing, for the whole
process, while it first runs the graph.

Fix: have the replacement call the original on every thread but the one that is compiling.
"""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

other_thread, reached_the_device = ThreadPoolExecutor(1), []


def restore():
    with mock.patch.object(torch.cuda.random, "_lazy_call") as to_the_device:
        torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))
    reached_the_device.append(to_the_device.called)


@torch.compiler.allow_in_graph
def pause(x):  # gives the other thread a turn when AOTAutograd first runs the graph
    if isinstance(x, FunctionalTensor) and not reached_the_device:
        other_thread.submit(restore).result(30)
    return x + 1


torch.compile(lambda x: pause(x), backend="aot_eager")(torch.ones(1, requires_grad=True))
assert reached_the_device == [True], "torch.cuda.set_rng_state did nothing"
