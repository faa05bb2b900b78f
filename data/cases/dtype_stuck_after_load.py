"""A loader sets bf16 for a moment, as from_pretrained does, beside a warm compiled function. It must not stick."""

import threading

import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
loading, compiling, loaded = (threading.Event() for _ in range(3))


def load():
    torch.set_default_dtype(torch.bfloat16)
    loading.set()
    compiling.wait(20)
    torch.set_default_dtype(torch.float32)
    loaded.set()


def backend(graph, inputs):
    if loading.is_set():  # the changed dtype alone causes this recompile
        compiling.set()
        loaded.wait(20)
    return graph


serve, x = torch.compile(lambda x: x + torch.full((2,), 1001.0), backend=backend), torch.zeros(2)
expected = serve(x)
loader = threading.Thread(target=load)
loader.start()
assert loading.wait(20)
serve(x)  # this one call sees bf16; that is the loader's doing
loader.join(30)
print("afterwards:", torch.get_default_dtype(), serve(x).tolist())
assert torch.get_default_dtype() is torch.float32 and torch.equal(serve(x), expected)
