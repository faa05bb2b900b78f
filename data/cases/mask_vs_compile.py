"""create_block_mask raises KeyError: 'custom', if another thread's compile ends meanwhile.

Expected: a loader thread can build a block mask for flex attention while a trainer compiles.

Got: `KeyError: 'custom'`, from `torch.fx.traceback.annotate`. Torch 2.12 and earlier pass.

Cause: `create_block_mask` uses `annotate`, which adds a key to the global dict `current_meta`, and later
deletes it. In between, the compile puts back the dict that it had found, which lacks that key.

Fix: keep `current_meta` for each thread. Pull request 184917 proposes that, for another symptom.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention.flex_attention import create_block_mask
from torch.overrides import TorchFunctionMode

tracing, building = threading.Event(), threading.Event()


@torch.compiler.allow_in_graph
def pause(x):  # holds the compile in its FX trace
    if get_proxy_mode():
        tracing.set()
        assert building.wait(60)
    return x + 1


class WaitForTheCompile(TorchFunctionMode):  # stands for a thread switch inside create_block_mask
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.argsort:
            building.set()
            compiling.result(60)
        return func(*args, **(kwargs or {}))


def build():
    return create_block_mask(lambda b, h, q, kv: q >= kv, None, None, 256, 256, device="cpu").to_dense()


expected = build()
compiling = ThreadPoolExecutor(1).submit(
    torch.compile(lambda x: pause(x), backend="aot_eager"), torch.ones(1)
)
assert tracing.wait(60)
with WaitForTheCompile():
    assert torch.equal(build(), expected)
assert building.is_set()
