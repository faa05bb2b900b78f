"""A fullgraph=True call no longer raises because another thread has reset the count of compiled frames.

Torch: 2.12 to 2.14 count a call's compiled frames in one counter. If it ends at 0, they warn or raise.
Fails: a second thread's call restarts the count just before the first reads it.
Change: once two threads have used the counter, a 0 raises only if dynamo says why it skipped the frame.
Assumes: each thread has its own counter from 2.15. That is in C++, so only the version shows it.
"""

import threading

import torch
from torch._dynamo import eval_frame

from ..editing.edits import Edits
from ..editing.errors import NotNeeded

OFF = -1


def apply(edits: Edits) -> None:
    swap = getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)
    if swap is None:
        raise NotNeeded("this torch does not count compiled frames")
    if torch.__version__ >= "2.15":
        raise NotNeeded("this torch already keeps the count per thread")
    callers: set[int] = set()
    skip_reasons = getattr(eval_frame, "get_skip_reasons", list)  # these are per thread

    def swap_if_trusted(value: int) -> int:
        callers.add(threading.get_ident())
        old = swap(value)
        return 1 if old == 0 and value == OFF and len(callers) > 1 and not skip_reasons() else old

    # Functions that are already wrapped read this global, and their code cannot be reached.
    edits.set(eval_frame, "set_fullgraph_compiled_frame_count", swap_if_trusted)
