"""A compile that imports a module deadlocks with that module's import, if the import compiles.

Expected: a plug-in can warm up a compiled function as it is imported, while another thread compiles code that
imports it.

Got: both threads wait for ever. After five seconds, this script prints their stacks and exits.

Cause: dynamo imports modules while it holds `compile_lock`, and so waits for the module's import lock. The
importing thread holds that, and waits for `compile_lock`.

Fix: when a module is still being imported by another thread, let go of `compile_lock`, wait for the import,
and start the compile again.
"""

import faulthandler
import pathlib
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

PLUGIN = """
import sys, torch
sys.importing.set()
assert sys.compiling.wait(60)
torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
GAIN = 2
"""
sys.importing, sys.compiling = threading.Event(), threading.Event()
folder = tempfile.TemporaryDirectory()
pathlib.Path(folder.name, "plugin.py").write_text(PLUGIN)
sys.path.insert(0, folder.name)


@torch.compiler.assume_constant_result
def announce():  # dynamo calls this while it traces
    sys.compiling.set()
    return 0


@torch.compile(backend="eager")
def scale(x):
    x = x + announce()
    import plugin

    return x * plugin.GAIN


torch.compile(lambda x: x - 1, backend="eager")(torch.ones(1))  # finishes dynamo's own imports
loading = ThreadPoolExecutor(1).submit(__import__, "plugin")
assert sys.importing.wait(60)
faulthandler.dump_traceback_later(5, exit=True)
assert scale(torch.ones(1)).item() == loading.result(60).GAIN
faulthandler.cancel_dump_traceback_later()
