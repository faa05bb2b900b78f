"""On a CUDA build with no GPU, torch's stand-in device guard outlives the thread that first compiles."""

from __future__ import annotations

import functools
import threading

import torch
from torch._subclasses import fake_tensor

from .edits import CannotApply, Edits, NotNeeded
from .rewriting import rewrite


def apply(edits: Edits) -> None:
    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet") or not torch.backends.cuda.is_built():
        raise NotNeeded("this torch makes no stand-in for a missing GPU here")
    if not torch.cuda.device_count():
        return _register()
    # The driver may be too old for these GPUs. Asking now would spoil CUDA for forked children.
    first = {"torch._C._ensureCUDADeviceGuardSet()": "_guard_register() or ..."}
    rewrite(edits, fake_tensor, "FakeTensorMode.__enter__", first, _guard_register=_register)


@functools.cache
def _register() -> None:
    """The stand-in lives in the storage of whichever thread asks first, and is used by all."""
    if threading.current_thread() is threading.main_thread():
        return torch._C._ensureCUDADeviceGuardSet()
    registered = threading.Event()

    def keep_alive() -> None:
        torch._C._ensureCUDADeviceGuardSet()
        registered.set()
        threading.Event().wait()  # its storage must last as long as the process

    threading.Thread(target=keep_alive, name="fxlab-device-guard", daemon=True).start()
    if not registered.wait(30):
        raise CannotApply("registering the stand-in timed out")
