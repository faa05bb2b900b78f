"""The GPUs are fake tensors' devices. They cause real recompiles, and run nothing."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fxlab import guard

from .helpers import busy_company, in_thread


def compiled_lengths(calls, **config):
    """Of these (device, length) calls, each on a thread of its own, how many ran compiled on each device."""

    def step(x):
        return x * 2 if torch.compiler.is_dynamo_compiling() else None

    def call(device, length):
        with FakeTensorMode():
            x = torch.empty(length, device=device)
        with torch._dynamo.config.patch(config):
            return fast(x) is not None

    torch._dynamo.reset()
    fast = torch.compile(step, backend=lambda graph, inputs: lambda *args: [args[-1]], dynamic=False)
    counts = {}
    with busy_company():
        for device, length in calls:
            counts[device] = counts.get(device, 0) + in_thread(call, device, length)
    return counts


GPUS = ["cuda:5", "cuda:6", "cuda:7"]
IN_STEP = [(gpu, length) for length in range(2, 12) for gpu in GPUS]


def case_each_gpu_keeps_the_graphs_that_its_own_process_would():
    assert sum(compiled_lengths(IN_STEP).values()) == 8
    guard.install()
    assert compiled_lengths(IN_STEP) == dict.fromkeys(GPUS, 8)


def case_a_gpu_that_reaches_the_limit_first_does_not_stop_the_others():
    guard.install()
    assert compiled_lengths([*sorted(IN_STEP), ("cuda:5", 2)]) == {"cuda:5": 9, "cuda:6": 8, "cuda:7": 8}


def case_the_accumulated_limit_is_for_each_gpu_too():
    guard.install()
    assert compiled_lengths(IN_STEP, accumulated_recompile_limit=5) == dict.fromkeys(GPUS, 5)


def case_one_device_has_torchs_limit():
    guard.install()
    for device in ("cpu", "cuda:5"):
        assert compiled_lengths([(device, length) for length in range(2, 14)]) == {device: 8}
