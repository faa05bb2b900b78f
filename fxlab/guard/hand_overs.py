"""Which threads work for this one? Traces and generators get their answer here.

A thread hands work over by starting a thread, by submitting a task to a ThreadPoolExecutor or a ThreadPool,
or by putting an item in a queue.Queue or a subclass. At that moment each of the `listeners` may write a note,
which the thread that takes the work can then read.
"""

import contextlib
import functools
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import thread as executor
from typing import Any

import torch

from .edits import Edits
from .import_hook import rewrite_later
from .rewriting import BODY, rewrite

# By the name of its note: a function of the way that the work goes, and the work. None leaves no note.
listeners: dict[object, Callable[[object, object], object]] = {}


class Job:
    """A thread's run, or one task of a pool."""

    def __init__(self, given: Any = None) -> None:
        self.is_foreign = given is None  # the main thread, or one that C++ started
        self.given = given or {}
        self.notes = self.given  # and those of the latest item from a queue
        self.last_queue = 0
        self.is_running = True
        self.tracks: list[Any] = []  # for replays.py
        self.forked_from: Any = None  # for streams.py


class _Mine(threading.local):
    def __init__(self) -> None:
        self.job = Job()


mine = _Mine()
_pool_results: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by their job's number


def is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def listen(edits: Edits) -> None:
    """Hook the standard library, unless another patch already has."""
    if "_guard_doing" in vars(threading):
        return
    edits.on_undo(listeners.clear)
    hooks: dict[str, Any] = {
        "_guard_listeners": listeners,
        "_guard_in_dynamo": torch.compiler.is_dynamo_compiling,
        "_guard_notes": _notes,
        "_guard_doing": _doing,
    }
    # With no listener, handing over calls nothing. Dynamo is not to see the calls either.
    heard = "if _guard_listeners and not _guard_in_dynamo(): "
    doing = "with _guard_doing(self): ..."

    starting = heard + "self._guard_given = _guard_notes('thread', [*vars(self).values()])\n..."
    rewrite(edits, threading, "Thread.start", {BODY: starting}, **hooks)
    rewrite(edits, threading, "Thread._bootstrap_inner", {BODY: doing})

    task, running = "(fn, args, kwargs)", "result = self.fn(*self.args, **self.kwargs)"
    if sys.version_info >= (3, 14):
        task, running = "task", "result = ctx.run(self.task)"
    submitting = heard + f"self._guard_given = _guard_notes('task', {task})\n..."
    rewrite(edits, executor, "_WorkItem.__init__", {BODY: submitting}, **hooks)
    rewrite(edits, executor, "_WorkItem.run", {running: doing})  # the job ends before its result is set

    # A ThreadPool's task is a plain tuple, so the notes wait on the object that will hold its result.
    submitting = (
        "...\n" + heard + "self._guard_given = _guard_notes('task', ()); _guard_results[self._job] = self"
    )
    for name in ("ApplyResult.__init__", "IMapIterator.__init__"):
        rewrite_later(edits, "multiprocessing.pool", name, {BODY: submitting}, **hooks)
    working = {"result = (True, func(*args, **kwds))": "with _guard_doing(_guard_results.get(job)): ..."}
    rewrite_later(edits, "multiprocessing.pool", "worker", working, _guard_results=_pool_results)

    if queue.Queue.__module__ == "queue":  # gevent has a Queue of its own
        # Subclasses replace _put, so the hook is in its caller, which holds the queue's lock.
        putting = "(_guard_listeners and not _guard_in_dynamo() and _guard_put(self, item), ...)"
        rewrite(edits, queue, "Queue.put", {"self._put(": putting}, _guard_put=_put, **hooks)


def _notes(way: object, work: object) -> dict[object, object]:
    return {name: note for name, write in listeners.copy().items() if (note := write(way, work)) is not None}


@contextlib.contextmanager
def _doing(carrier: object) -> Iterator[None]:
    outer = mine.job
    job = mine.job = Job(getattr(carrier, "_guard_given", {}))
    try:
        yield
    finally:
        job.is_running, mine.job = False, outer
        job.given = job.notes = {}  # or each job would keep alive the one that gave it


def _put(items: Any, item: object) -> None:
    """Until the queue is empty again, it has a _get of its own, which passes on each item's notes."""
    by_item = vars(items).setdefault("_get", functools.partial(_get, weakref.ref(items), {})).args[1]
    by_item[id(item)] = by_item["latest"] = _notes(id(items), item)


def _get(queue_ref: Any, by_item: dict[object, Any]) -> Any:
    items = queue_ref()  # a strong reference would keep an abandoned queue's batches until a collection
    item, job = type(items)._get(items), mine.job
    notes = by_item.get(id(item), by_item["latest"])  # a subclass may return part of what was put
    # An item with no notes from some other queue, such as a connection from a pool, is not new work.
    if notes or job.last_queue == id(items):
        job.notes, job.last_queue = job.given | notes, id(items)
    if not items._qsize():
        del items._get
    return item
