"""Tell a thread that is waiting on a lock from one that is merely slow."""

from __future__ import annotations

import dis
import functools
import threading
from types import CodeType, FrameType

from ..guard.other_threads import top_frame


def waits_on_lock(thread: threading.Thread) -> bool:
    with top_frame(thread) as frame:
        return frame is not None and _waits(frame)


def _waits(top: FrameType) -> bool:
    if top.f_globals is not vars(threading):
        return _takes_lock(top.f_code, top.f_lasti)
    # Every wait in `threading` ends in acquire(). It counts only as part of some lock's own acquire.
    frame: FrameType | None = top
    while frame is not None:
        if frame.f_code.co_name in ("acquire", "__enter__"):
            return True
        if frame.f_globals is not vars(threading):
            break
        frame = frame.f_back
    return False


@functools.cache
def _takes_lock(code: CodeType, offset: int) -> bool:
    """Whether this instruction enters a `with` or calls acquire(). Bytecode: notebook cells have no file."""
    before = [op for op in dis.get_instructions(code) if op.offset <= offset]
    current = before[-1]
    if current.opname == "BEFORE_WITH":
        return True
    line = current.positions and current.positions.lineno
    names = {op.argrepr for op in before if op.positions and op.positions.lineno == line}
    return "CALL" in current.opname and any("acquire" in name or "__enter__" in name for name in names)
