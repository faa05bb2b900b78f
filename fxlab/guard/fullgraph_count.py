"""A fullgraph=True call no longer raises because another thread has reset the count of compiled frames."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor

from torch._dynamo import eval_frame

from .edits import Edits, NotNeeded

OFF = -1


def apply(edits: Edits) -> None:
    swap = getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)
    if swap is None:
        raise NotNeeded("this torch does not count compiled frames")
    before = swap(0)
    with ThreadPoolExecutor(1) as other:
        is_shared = other.submit(swap, OFF).result(30) != OFF
    swap(before)
    if not is_shared:
        raise NotNeeded("this torch already keeps the count per thread")
    callers: set[int] = set()
    skip_reasons = getattr(eval_frame, "get_skip_reasons", list)  # these are per thread

    def swap_if_trusted(value: int) -> int:
        """Once two threads count, a count of 0 proves nothing."""
        callers.add(threading.get_ident())
        old = swap(value)
        return 1 if old == 0 and value == OFF and len(callers) > 1 and not skip_reasons() else old

    # Functions that are already wrapped read this global, and their code cannot be reached.
    edits.replace(eval_frame, "set_fullgraph_compiled_frame_count", swap_if_trusted)
