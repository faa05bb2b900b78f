"""Stop one thread at an exact point inside torch, so that a race happens on demand."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import Any, Literal

from ...results.stacks import top_frame

POLL_SECONDS = 0.01
POLLS_TO_BE_SURE = 5


def hold(
    until: Callable[[], bool], others: Sequence[threading.Thread], patience: float
) -> Literal["done", "waiting", "slow"]:
    """Keep the calling thread here until the others are done, or wait on a lock that it may be holding."""
    deadline, blocked = time.monotonic() + patience, 0
    while not until():
        alive = [thread for thread in others if thread.is_alive()]
        blocked = blocked + 1 if any(map(waits_on_lock, alive)) else 0
        if blocked >= POLLS_TO_BE_SURE:
            return "waiting"
        if time.monotonic() > deadline:
            return "slow"
        time.sleep(POLL_SECONDS / 20 if not blocked else POLL_SECONDS)
    return "done"


@contextmanager
def listening(listener: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Give this thread's profiler events to a listener, which dynamo must not compile."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(listener.__code__)
    sys.setprofile(listener)
    try:
        yield
    finally:
        sys.setprofile(None)


def at_each(event: str, name: str, action: Callable[[int], object]) -> AbstractContextManager[None]:
    """Call action(n) at this thread's nth profiler event for the function of that name."""
    count = itertools.count(1)

    def listen(frame: FrameType, happened: str, function: Any) -> None:
        if happened == event and name == (function.__name__ if event[:2] == "c_" else frame.f_code.co_name):
            action(next(count))

    return listening(listen)


def in_trace() -> bool:
    """Whether Tracer.trace is on this thread's stack. Dynamo also makes nodes, outside any trace."""
    return any(frame.f_code.co_qualname == "Tracer.trace" for frame, _ in traceback.walk_stack(None))


def in_next_trace(action: Callable[[], object]) -> None:
    """Call action() once, from inside this thread's next Tracer.trace, with all of its patches in place."""
    from torch.fx import Tracer

    create_node, me, pending = Tracer.create_node, threading.current_thread(), [action]

    def create_node_after_action(tracer: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
        if kind == "call_function" and pending and threading.current_thread() is me and in_trace():
            pending.pop()()
        return create_node(tracer, kind, *args, **kwargs)

    Tracer.create_node = create_node_after_action


def waits_on_lock(thread: threading.Thread) -> bool:
    """Tells a thread that is waiting on a lock from one that is merely slow."""
    with top_frame(thread) as frame:
        return frame is not None and _waits(frame)


def _waits(top: FrameType) -> bool:
    if top.f_globals is not vars(threading):
        return _takes_lock(top.f_code, top.f_lasti)
    # Every wait in `threading` ends in acquire(). It counts only as part of some lock's own acquire.
    for frame, _ in traceback.walk_stack(top):
        if frame.f_code.co_name in ("acquire", "__enter__"):
            return True
        if frame.f_globals is not vars(threading):
            break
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
