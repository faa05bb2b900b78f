"""One thread imports a module that traces at import time; another compiles code that imports it too."""

import os
import pathlib
import sys
import tempfile
import threading

import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
sys.importing, sys.compiling = threading.Event(), threading.Event()
folder = tempfile.TemporaryDirectory()
pathlib.Path(folder.name, "plugin.py").write_text(
    "import sys, torch\n"
    "sys.importing.set(); assert sys.compiling.wait(60)\n"
    "PATTERN = torch.fx.symbolic_trace(lambda x: x + 1)\n"
    "SCALE = 2\n"
)
sys.path.insert(0, folder.name)


@torch.compiler.assume_constant_result
def reached():
    sys.compiling.set()
    return 0


@torch.compile(backend="eager")
def step(x):
    x = x + reached()
    import plugin

    return x * plugin.SCALE


out = []
loader = threading.Thread(target=lambda: __import__("plugin"), daemon=True)
caller = threading.Thread(target=lambda: out.append(step(torch.ones(1)).item()), daemon=True)
loader.start()
assert sys.importing.wait(60)
caller.start()
assert sys.compiling.wait(60)
caller.join(12)
folder.cleanup()
print("deadlock" if caller.is_alive() else out, flush=True)
os._exit(out != [2])
