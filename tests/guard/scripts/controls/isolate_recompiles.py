"""One thread: two torch.compile(isolate_recompiles=True) wrappers of one function each keep one cache entry."""

import inspect
import time

import torch
from torch._dynamo.eval_frame import _debug_get_cache_entry_list as entries

if "isolate_recompiles" not in inspect.signature(torch.compile).parameters:
    print("n/a: this torch has no isolate_recompiles")
    raise SystemExit(0)
runs = []


def backend(graph, inputs):
    return lambda *args: (runs.append(1), graph(*args))[1]


def step(x):
    return x.sin() + 1


first, second = (torch.compile(step, backend=backend, isolate_recompiles=True, dynamic=False) for _ in "ab")
x = torch.ones(2)
first(x), second(x)
start = time.process_time()
for _ in range(300):
    second(x)
cost, held = (time.process_time() - start) / 300 * 1e6, len(entries(step.__code__))
runs.clear()
second(torch.ones(3))
print(f"{held} cache entries, {cost:.0f} us a call, new shape compiled: {bool(runs)}")
assert held == 2 and runs
