"""With error_on_nested_fx_trace off, one flex attention call beside a compile leaves the flag set for good."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention.flex_attention import flex_attention

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
flex, q, calls = torch.compile(flex_attention, backend="eager"), torch.ones(1, 1, 128, 16), []
runs_compiled = torch.compile(lambda x: (x + 1, torch.compiler.is_dynamo_compiling()), backend="eager")
flex(q, q, q)


@torch.compiler.allow_in_graph
def gate(x):
    if get_proxy_mode():
        # This call sees the flag, so it runs uncompiled. That saves the flag, clears it, and later restores it.
        calls.append(ThreadPoolExecutor(1).submit(flex, q, q, q))
        deadline = time.monotonic() + 30
        while is_fx_symbolic_tracing() and time.monotonic() < deadline:
            time.sleep(0.001)
    return x.sin()


before = runs_compiled(q)[1]
torch.compile(lambda x: gate(x), backend="aot_eager")(q)
calls[0].result(60)
after = {"flag left set": is_fx_symbolic_tracing(), "runs compiled afterwards": runs_compiled(q)[1]}
print(json.dumps({"ran compiled before": before, **after}))
