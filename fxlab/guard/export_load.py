"""Threads can load exported programs at the same time."""

from torch._export.serde import serialize

from .edits import Edits
from .per_thread import localise


def apply(edits: Edits) -> None:
    localise(edits, serialize, {"_CURRENT_DESERIALIZER": None})
