"""On a CUDA build with no GPU, torch's stand-in device guard outlives the thread that first compiles."""

from __future__ import annotations

import threading

import torch

from .edits import CannotApply, Edits, NotNeeded


def apply(edits: Edits) -> None:
    # The stand-in lives in the storage of whichever thread asks first, and is used by all.
    register = getattr(torch._C, "_ensureCUDADeviceGuardSet", None)
    if register is None or not torch.backends.cuda.is_built() or torch.cuda.device_count():
        raise NotNeeded("this torch makes no stand-in for a missing GPU here")
    if threading.current_thread() is threading.main_thread():
        register()
        return
    registered = threading.Event()

    def keep_alive() -> None:
        register()
        registered.set()
        threading.Event().wait()  # its storage must last as long as the process

    threading.Thread(target=keep_alive, name="fxlab-device-guard", daemon=True).start()
    if not registered.wait(30):
        raise CannotApply("registering the stand-in timed out")
