"""A lock round the forward pass of a checkpointed step. Its backward calls the compiled function again."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import checkpoint

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
lock, tracing, stepped = threading.Lock(), threading.Event(), threading.Event()


@torch.compiler.allow_in_graph
def gate(x):
    if get_proxy_mode() and len(x) == 3:
        tracing.set()
        stepped.wait(60)
    return x.sin()


def forward(length):
    with lock:
        return checkpoint(attend, torch.ones(length, requires_grad=True), use_reentrant=False).sum()


attend = torch.compile(lambda x: gate(x), backend="aot_eager", dynamic=False)
loss, died = forward(2), []
other = ThreadPoolExecutor(1).submit(forward, 3)
assert tracing.wait(60)
try:
    loss.backward()
except RuntimeError as error:
    died.append(str(error))
stepped.set()
other.result(60)
print(json.dumps({"died": died}))
