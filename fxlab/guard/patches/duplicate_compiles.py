"""A thread that waited for a compile uses its result, where torch would compile the same graph again.

Torch: dynamo looks in its cache before it takes its lock, and not after. A look can also miss a graph that
    another thread's call moves to the front of the cache meanwhile.
Fails: two threads miss together and both compile. The duplicates use up the recompile limit, and new
    shapes then silently run in eager mode.
Change: after the wait, run the other thread's graph if dynamo's guards for it pass on this call. Once a
    thread has missed a graph of its own, which is sure proof of the second race, the cache keeps its order.
Assumes: a graph whose guards pass, from the same backend, is one that the cache would have served. That
    is not so once a process has used guard collectives, and the patch then does nothing.
"""

import dataclasses
import threading
import weakref
from typing import Any

from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.types import GuardedCode, wrap_guarded_code

from ..editing.edits import Edits
from ..services import compiles
from ..services.compiles import Compile, cache_entries, cache_region, never_matching

CHANGES = {
    "compute_cache_size(": "_guard.duplicate_compiles.uncount(..., frame)",
    "global initial_global_state": (
        "if reused := _guard.duplicate_compiles.reuse(self, frame): return reused\n..."
    ),
    "_compile(": "_guard.duplicate_compiles.announce(..., self, frame)",
}
SPENT = "<used once>"
# With guard collectives, one rank's miss makes every rank compile, so a rank must not reuse a graph instead.
has_guard_collectives = False

# By guard manager: the thread that compiled the graph, and the region of the cache that it is for.
# The reference to the thread is weak, because a Thread object may hold a finished trial's data.
_origins: weakref.WeakKeyDictionary[Any, tuple[object, int]] = weakref.WeakKeyDictionary()


def apply(edits: Edits) -> None:
    never_matching()  # fail now, and not in the middle of a compile, if this torch cannot build one
    edits.needs(compiles.apply)
    edits.described.append("adds an entry that never matches to dynamo's cache, each time it reuses a graph")
    edits.rewrite(convert_frame, "ConvertFrameAssert.__call__", CHANGES)
    noting = "_guard.duplicate_compiles.has_guard_collectives = True\n..."
    edits.rewrite(eval_frame, "guard_collectives_hook", noting)


def announce(result: Any, converter: Any, frame: Any) -> Any:
    if result.guarded_code is not None and not converter._export:
        _origins[result.guarded_code.guard_manager] = weakref.ref(threading.current_thread()), cache_region()
        for waiting in Compile.of_other_threads():  # they may look before this graph has reached the cache
            waiting.finished_graphs.append((frame.f_code, innermost_backend(converter), result.guarded_code))
    return result


def reuse(converter: Any, frame: Any) -> Any:
    """A stored graph, if dynamo would have taken it from the cache had it looked just now."""
    me, code = weakref.ref(threading.current_thread()), frame.f_code
    cached = [(code, entry.backend, entry) for entry in cache_entries(frame)]
    waited = compiles.WholeCompile.mine()
    if has_guard_collectives or not (waited and waited.is_beside_threads):
        return None
    for original, backend, graph in waited.finished_graphs + cached:
        thread, its_region = _origins.get(graph.guard_manager, (me, None))
        if its_region != cache_region() or original is not code or converter._export:
            continue
        if backend == innermost_backend(converter) and graph.guard_manager.check(frame.f_locals):
            if thread == me:
                compiles.fix_the_order()
            return _used_once(graph)
    return None


def _used_once(graph: Any) -> Any:
    """Dynamo caches whatever a compile returns, so this code comes with guards that never pass."""
    guards = never_matching()
    # An entry tied to an object that the frame lacks does not count towards recompile_limit.
    guards.id_matched_objs = {SPENT: weakref.ref(GuardedCode)}
    return wrap_guarded_code(GuardedCode(graph.code, guards, graph.compile_id, graph.trace_annotation))


def uncount(size: Any, frame: Any) -> Any:
    """Nor may such entries count towards accumulated_recompile_limit."""
    spent = sum(SPENT in entry.guard_manager.id_matched_objs for entry in cache_entries(frame))
    least = size.num_cache_entries_with_same_id_matched_objs
    return dataclasses.replace(
        size, **{name: max(count - spent, least) for name, count in vars(size).items()}
    )
