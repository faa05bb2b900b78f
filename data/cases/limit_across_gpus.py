"""All of a process's GPUs share one recompile limit, so ordinary shapes run in eager mode.

Expected: five shapes on each of two GPUs are all compiled, as they would be in a process for each GPU.

Got: the ninth and tenth run in eager mode, after one logged warning. The script uses fake tensors, so it
needs no GPU. No second thread is needed: `--one-thread` uses both GPUs from one.

Cause: dynamo guards on the device's index, so each GPU needs graphs of its own. But all of a function's
graphs count towards one `recompile_limit`.

Fix: count only the graphs that are for this call's device, as is already done for graphs that are for another
`nn.Module`.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._subclasses.fake_tensor import FakeTensorMode


@torch.compile(backend=lambda graph, inputs: lambda *args: args, dynamic=False)  # it runs no kernel
def none_if_eager(x):
    return x * 2 if torch.compiler.is_dynamo_compiling() else None


def work(gpu):
    for length in range(2, 7):
        with FakeTensorMode():
            x = torch.empty(length, device=f"cuda:{gpu}")
        assert none_if_eager(x) is not None, f"shape number {length - 1} on cuda:{gpu} ran in eager mode"


if torch.cuda.device_count() == 1:
    print("n/a: this needs two GPUs, or none; set CUDA_VISIBLE_DEVICES=''")
    raise SystemExit
work(0)
if "--one-thread" in sys.argv:
    work(1)
else:
    ThreadPoolExecutor(1).submit(work, 1).result(60)
