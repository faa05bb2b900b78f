"""A plug-in warms up a compiled function as it is imported, while another thread compiles code that imports it."""

import faulthandler
import os
import pathlib
import sys
import tempfile
import threading

import torch

torch._C._ensureCUDADeviceGuardSet()
importing, right = threading.Event(), []
folder = tempfile.TemporaryDirectory()
pathlib.Path(folder.name, "plugin.py").write_text(
    "import time, torch, __main__\n"
    "GAIN = 2\n"
    "__main__.importing.set()\n"
    "time.sleep(4)\n"
    "torch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))\n"
)
sys.path.insert(0, folder.name)
torch.compile(lambda x: x - 1, backend="eager")(torch.ones(1))


@torch.compile(backend="eager")
def scale(x):
    import plugin

    return x * plugin.GAIN


loader = threading.Thread(
    target=lambda: right.append(__import__("plugin").GAIN == 2), name="loader", daemon=True
)
server = threading.Thread(
    target=lambda: right.append(scale(torch.ones(1)).item() == 2), name="server", daemon=True
)
loader.start()
importing.wait(30)
server.start()
server.join(25)
loader.join(5)
print("right answers:", right, flush=True)
if server.is_alive():
    faulthandler.dump_traceback()
os._exit(right != [True, True])
