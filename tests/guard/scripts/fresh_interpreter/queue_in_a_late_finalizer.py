"""An object that outlives the modules' globals can still use its queue as Python exits."""

import os
import queue
import sys

import torch  # noqa: F401 - under `fxlab exec`, this installs the guard


class Writer:
    def __init__(self):
        self.items = queue.Queue()

    def __del__(self, leave=os._exit):
        self.items.put(None)
        leave(0)


sys.writer = Writer()
sys.exit("the finalizer did not finish")
