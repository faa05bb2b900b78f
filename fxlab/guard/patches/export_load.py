"""Threads can load exported programs at the same time.

Torch: torch.export.load keeps its deserializer in a global, and asserts that there is none yet.
Fails: a second load begins before the first has ended.
Change: each thread has its own value of that global.
Assumes: one load runs on one thread.
"""

from torch._export.serde import serialize

from ..editing.edits import Edits
from ..services.per_thread import localise


def apply(edits: Edits) -> None:
    localise(edits, serialize, {"_CURRENT_DESERIALIZER": None})
