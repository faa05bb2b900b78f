"""Three (fake) GPUs each train and evaluate through one compiled function. Each would stay compiled in a process of its own."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch._subclasses.fake_tensor import FakeTensorMode


def step(x):
    return x * 2 if torch.compiler.is_dynamo_compiling() else None  # None marks an uncompiled call


def call(gpu, length, training):
    with FakeTensorMode():
        x = torch.empty(length, device=f"cuda:{gpu}")
    with torch.set_grad_enabled(training):
        return fast(x) is None


fast, workers = torch.compile(step, backend=lambda graph, inputs: lambda *args: [args[-1]]), {}
uncompiled = [
    workers.setdefault(gpu, ThreadPoolExecutor(1)).submit(call, gpu, length, training).result(60)
    for length in (16, 24, 40)
    for training in (True, False)
    for gpu in (5, 6, 7)
]
print(sum(uncompiled), "of", len(uncompiled), "calls ran uncompiled")
assert not any(uncompiled)
