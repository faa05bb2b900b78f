"""64 threads that meet 6 shapes together must get 6 compiled graphs, well under recompile_limit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo import convert_frame

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
THREADS, arrived, ran = 64, threading.Semaphore(0), set()
check = convert_frame.trace_rules.check


def noting_arrival(code, *args, **kwargs):  # runs after a cache miss and before dynamo's lock
    if code is step.__code__:
        arrived.release()
    return check(code, *args, **kwargs)


def backend(graph, inputs):
    length = len(inputs[0])
    if length not in seen:
        seen.add(length)
        assert all(arrived.acquire(timeout=30) for _ in range(THREADS))
    return lambda *args: (ran.add(length), graph(*args))[1]


def step(x):
    return x.sin()


seen, convert_frame.trace_rules.check = set(), noting_arrival
fast = torch.compile(step, backend=backend, dynamic=False)
with ThreadPoolExecutor(THREADS) as pool:
    for length in range(2, 8):
        for call in [pool.submit(fast, torch.ones(length)) for _ in range(THREADS)]:
            call.result(120)
print("shapes that ran compiled:", sorted(ran))
assert len(ran) == 6
