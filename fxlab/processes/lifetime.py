"""How processes end: with the process that started them, or on a signal."""

import ctypes
import signal
import sys


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def signal_name(number: int) -> str:
    """Return "SIGTERM" for the `number` 15. Most real-time signals have no name, and give "signal 40"."""
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
