"""Keep a child process from outliving the process that started it."""

import ctypes
import signal
import sys


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
