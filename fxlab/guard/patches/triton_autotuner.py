"""Triton's autotuner keeps each launch's arguments and saved tensors per thread, with no lock.

Triton: Autotuner.run stores them on the shared object, and clears them when any launch ends.
Fails: one thread's launch ends while another thread is still tuning, which then reads None.
Change: a thread reads back what it wrote itself.
Assumes: SCRATCH names everything that a launch stores there.
"""

import importlib.util
import threading
import weakref
from typing import Any

from ..editing.edits import Edits
from ..editing.errors import NotNeeded

# What Autotuner.run stores on the shared object and reads back later in the same launch.
SCRATCH = ("nargs", "restore_copies", "configs_timings", "bench_time")


class _OwnValue(threading.local):
    """An attribute for which a thread reads what it last wrote; failing that, what anyone last wrote."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.values: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()

    def __get__(self, tuner: Any, owner: type | None = None) -> object:
        if tuner is None:
            return self
        if self.name not in vars(tuner):
            raise AttributeError(self.name)
        return self.values.get(tuner, vars(tuner)[self.name])

    def __set__(self, tuner: Any, value: object) -> None:
        self.values[tuner] = vars(tuner)[self.name] = value


def apply(edits: Edits) -> None:
    if importlib.util.find_spec("triton") is None:
        raise NotNeeded("Triton is not installed")
    from triton.runtime.autotuner import Autotuner

    for name in SCRATCH:
        edits.set(Autotuner, name, _OwnValue(name))
