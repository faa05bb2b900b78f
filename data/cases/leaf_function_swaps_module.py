"""Two warm compiled models that pass a module to a leaf_function must each use their own module."""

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
print("first model gave", call.result(60).item())
assert call.result(0).item() == 1
