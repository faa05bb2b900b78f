"""A fullgraph=True call no longer raises because another thread has reset the count of compiled frames.

Torch: 2.13 and 2.14 count a call's compiled frames in one counter, and raise if it is 0 at the end.
Fails: a second thread's call restarts the count just before the first reads it.
Change: once two threads have used the counter, a 0 raises only if dynamo says why it skipped the frame.
Assumes: the counter is shared, which a short-lived thread tests at install().
"""

import _thread
import queue
import threading

from torch._dynamo import eval_frame

from ..editing.edits import Edits
from ..editing.errors import CannotApply, NotNeeded

OFF = -1


def apply(edits: Edits) -> None:
    swap = getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)
    if swap is None:
        raise NotNeeded("this torch does not count compiled frames")
    before, seen_elsewhere = swap(0), queue.SimpleQueue()  # type: ignore[var-annotated]
    try:
        _thread.start_new_thread(lambda: seen_elsewhere.put(swap(OFF)), ())
        if seen_elsewhere.get(timeout=30) == OFF:
            raise NotNeeded("this torch already keeps the count per thread")
    except (RuntimeError, queue.Empty) as error:
        raise CannotApply("no thread could be started to test the counter") from error
    finally:
        swap(before)
    callers: set[int] = set()
    skip_reasons = getattr(eval_frame, "get_skip_reasons", list)  # these are per thread

    def swap_if_trusted(value: int) -> int:
        callers.add(threading.get_ident())
        old = swap(value)
        return 1 if old == 0 and value == OFF and len(callers) > 1 and not skip_reasons() else old

    # Functions that are already wrapped read this global, and their code cannot be reached.
    edits.set(eval_frame, "set_fullgraph_compiled_frame_count", swap_if_trusted)
