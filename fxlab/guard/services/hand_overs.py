"""Which thread gave this one its work?

A thread hands work over by starting a thread, by submitting a task to a ThreadPoolExecutor or a ThreadPool,
or by putting an item in a queue.Queue or a subclass. At that moment each of the `listeners` may give a value
to go with the work. The thread that takes the work finds those values in `mine.context`.
"""

import functools
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import thread as executor
from typing import Any

from ..editing.edits import Edits
from ..editing.templates import IS_LOADED
from . import threads

# By the key that its value gets in the context: a function of the work. It returns None to add nothing.
listeners: dict[object, Callable[[object], object]] = {}
# With no listener, handing over calls nothing. Dynamo is not to see the calls either.
IF_HEARD = f"if {IS_LOADED} and _guard.hand_overs.listeners and not _guard.in_dynamo(): _guard.hand_overs."

# Contexts that wait in a queue, by its id and then the item's. They are kept here, and not on the queue,
# so that it can be copied and pickled as ever.
_in_queues: dict[int, dict[object, Any]] = {}
pool_results: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by their job's number


class _Mine(threading.local):
    def __init__(self) -> None:
        self.last_queue = 0
        # current_thread() would make Python list a thread that C++ started.
        self.take(vars(threading)["_active"].get(threading.get_ident()))

    def take(self, carrier: object) -> None:
        self.given: dict[object, Any] = getattr(carrier, "_guard_context", {})  # with the thread or the task
        self.context = self.given  # the same, and what came with the latest item from a queue


mine = _Mine()


def apply(edits: Edits) -> None:
    edits.needs(threads.apply)
    edits.listen(threads.on_start, lambda thread: give(thread, list(vars(thread).values())))

    task, running = "(fn, args, kwargs)", "result = self.fn(*self.args, **self.kwargs)"
    if sys.version_info >= (3, 14):
        task, running = "task", "result = ctx.run(self.task)"
    doing = "_guard.hand_overs.mine.take({})\n...\n_guard.hand_overs.mine.take(None)"
    edits.rewrite(executor, "_WorkItem.__init__", f"{IF_HEARD}give(self, {task})\n...")
    edits.rewrite(executor, "_WorkItem.run", {running: doing.format("self")})

    for name in ("ApplyResult.__init__", "IMapIterator.__init__"):
        edits.rewrite("multiprocessing.pool", name, f"...\n{IF_HEARD}give_to_pool(self)")
    working = {
        "result = (True, func(*args, **kwds))": doing.format("_guard.hand_overs.pool_results.get(job)")
    }
    edits.rewrite("multiprocessing.pool", "worker", working)

    if queue.Queue.__module__ == "queue":  # gevent has a Queue of its own
        # Subclasses replace _put and _get, so the hooks are in their callers, which hold the queue's lock.
        edits.rewrite(queue, "Queue.put", {"self.unfinished_tasks += 1": f"...\n{IF_HEARD}put(self, item)"})
        edits.rewrite(queue, "Queue.get", {"return item": f"{IF_HEARD}got(self, item)\n..."})
        # For a thread that was already waiting in get() when the guard was installed.
        edits.rewrite(queue, "Queue._get", f"{IF_HEARD}got(self, self.queue[0])\n...")


def stop_listening(key: object) -> None:
    """Remove the listener that has this `key`."""
    listeners.pop(key, None)
    if not listeners:
        _in_queues.clear()


def _context_for(work: object) -> dict[object, object]:
    return {key: value for key, listener in listeners.copy().items() if (value := listener(work)) is not None}


def give(carrier: object, work: object) -> None:
    if context := _context_for(work):
        vars(carrier)["_guard_context"] = context


def give_to_pool(result: Any) -> None:
    """A ThreadPool's task is a plain tuple, so the context waits on the object that will hold its result."""
    give(result, ())
    pool_results[result._job] = result


def put(items: Any, item: object) -> None:
    if id(items) not in _in_queues or items._qsize() == 1:
        # The callback is written in C. Ctrl-C would be lost if it landed in one that is written in Python.
        _in_queues[id(items)] = {"queue": weakref.ref(items, functools.partial(_in_queues.pop, id(items)))}
    by_item = _in_queues.get(id(items), {})
    by_item[id(item)] = by_item["latest"] = _context_for(item)


def got(items: Any, item: object) -> None:
    by_item = _in_queues.get(id(items), {})
    context = by_item.get(id(item), by_item.get("latest", {}))  # a subclass may return part of what was put
    # An item with no context from some other queue, such as a connection from a pool, is not new work.
    if context or mine.last_queue == id(items):
        mine.context = mine.given | context
        mine.last_queue = id(items)
