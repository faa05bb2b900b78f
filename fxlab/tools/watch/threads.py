"""The job's threads: which there are, what to call them, and where they stand."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from typing import Any

from ...results.stacks import stack_of, top_frame
from .call_sites import own_stack, users_line

Party = dict[str, Any]  # the other thread of a finding, as `other` and `other_line`; empty if there is none
HOUSEKEEPERS = ("InductorSubproc", "subproc_worker_timer")
POLL_SECONDS = 0.0001  # often enough to catch a thread in one short tensor operation

_names: weakref.WeakKeyDictionary[threading.Thread, str] = weakref.WeakKeyDictionary()
namesakes: Counter[str] = Counter()  # how many of the threads that we have named had each name


def name_of(thread: threading.Thread | None = None) -> str:
    """Name this `thread`, or else the current one. Some pools use one name, so later threads get a number."""
    thread = thread or threading.current_thread()
    if thread not in _names:
        namesakes[thread.name] += 1
        number = namesakes[thread.name]
        _names[thread] = thread.name + f" #{number}" * (number > 1)
    return _names[thread]


def about_other(thread: threading.Thread) -> Party:
    """The other party to a finding, and the line that it is on now."""
    with top_frame(thread) as top:
        stack = own_stack(top) if top else []
    return {"other": name_of(thread), "other_line": users_line(stack)}


def other_threads(working: bool = False) -> list[threading.Thread]:
    """The job's own, without the helpers that torch and tqdm start. `working` omits those in a join()."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and thread.name not in HOUSEKEEPERS
        and not type(thread).__module__.startswith("tqdm")
        and not isinstance(thread, threading._DummyThread)  # autograd's device threads
        and not (working and any(code.co_qualname == "Thread.join" for code in stack_of(thread)[:2]))
    ]
