"""A compiled call uses another thread's module or stream in place of its own.

Expected: each of two compiled functions uses the module that it passes to a `leaf_function`, so the first
gives 1.

Got: the first gives 2, from the other thread's module. Streams and events are passed in the same way. If the
other thread compiles instead, the call raises `Index not registered in index_to_user_object_weakref`.

Cause: a compiled call puts such objects in one global table, and its graph looks them up by index. Before the
lookup, another call fills the table with its own objects, or a compile empties it.

Fix: keep a table for each thread, or pass the objects to the graph as inputs.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo.decorators import leaf_function

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
park, inside, leave = (threading.Event() for _ in range(3))


@leaf_function
def scaled(module, x):
    return (x * module.scale,)


scaled.register_fake(lambda module, x: (torch.empty_like(x),))


def pausing(graph, inputs):  # the pause stands for any earlier op in the graph that lets go of the GIL
    def run(*args):
        if park.is_set():
            inside.set()
            assert leave.wait(60)
        return graph(*args)

    return run


one, two, x = torch.nn.Identity(), torch.nn.Identity(), torch.ones(1)
one.scale, two.scale = 1, 2
first = torch.compile(lambda x: scaled(one, x)[0], backend=pausing)
second = torch.compile(lambda x: scaled(two, x)[0], backend="eager")
assert (first(x).item(), second(x).item()) == (1, 2)
park.set()
call = ThreadPoolExecutor(1).submit(first, x)
assert inside.wait(60)
second(x)
leave.set()
assert call.result(60).item() == 1, "the first model used the second one's module"
