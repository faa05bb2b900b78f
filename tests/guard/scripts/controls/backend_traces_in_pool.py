"""A custom backend that runs make_fx on a worker thread and waits for it must finish."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.fx.experimental.proxy_tensor import make_fx

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
pool = ThreadPoolExecutor(1)


def backend(graph, inputs):
    lowered = pool.submit(lambda: make_fx(graph)(*inputs))
    try:
        return lowered.result(timeout=12)  # over twice the guard's stall escape
    except TimeoutError:
        print("deadlock: the worker's make_fx waits for the compile that waits for it", flush=True)
        os._exit(1)


assert torch.compile(lambda x: x * 2, backend=backend)(torch.ones(1)).item() == 2
