"""The default dtype stays bfloat16 for good, if a model is loaded beside a compile.

Expected: a loader sets bfloat16 for a moment, as `from_pretrained` does. Once it has put float32 back, that
holds.

Got: the default stays bfloat16, and later results lose precision. The settings for determinism and matmul
precision can stick in the same way.

Cause: a compile saves these process-wide settings, and writes them back at its end, over any change that
another thread has made meanwhile.

Fix: write back only a setting that the compile itself changed, and trace again if another thread changed one.
"""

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
assert torch.get_default_dtype() is torch.float32, f"afterwards: {torch.get_default_dtype()}"
assert torch.equal(serve(x), expected)
