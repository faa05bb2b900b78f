"""On a CUDA build with no GPU, torch's stand-in device outlives the thread that first compiles.

Torch: the first fake tensor registers a stand-in for CUDA, kept in the storage of the thread that asked.
Fails: that thread exits, and the next compile uses freed memory.
Change: unless the main thread asks first, a thread that never exits registers it. That cannot be undone.
Assumes: nothing more than torch does, since it happens at the moment when torch would register it.
"""

import _thread
import contextlib
import threading
from collections.abc import Callable

import torch

from ..editing.edits import Attribute, Edits
from ..editing.errors import NotNeeded
from ..services.waits import give_up

_registered = threading.Event()


def apply(edits: Edits) -> None:
    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet") or not torch.backends.cuda.is_built():
        raise NotNeeded("this torch makes no stand-in for a missing GPU")
    edits.add(Attribute(torch._C, "_ensureCUDADeviceGuardSet"), _on_a_lasting_thread)


def _on_a_lasting_thread(register: Callable[[], object]) -> Callable[[], None]:
    def register_and_stay() -> None:
        register()
        _registered.set()
        threading.Event().wait()  # this thread's storage must last as long as the process

    def register_for_good() -> None:
        if not _registered.is_set() and threading.get_ident() != threading.main_thread().ident:
            # Python 3.12 starts no thread once the main one has ended.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(register_and_stay, ())  # threading.enumerate() does not list it
                if not _registered.wait(30):
                    give_up("the thread that keeps torch's stand-in device")
        register()
        _registered.set()

    return register_for_good
