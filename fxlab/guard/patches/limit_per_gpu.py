"""Each GPU has a recompile limit of its own, as it would in a process of its own.

Torch: a graph is for one device, but all of a function's graphs count towards one limit, of 8 by default.
Fails: three GPUs that train and evaluate pass the limit, and new shapes then silently run in eager mode.
Change: note where in its inputs each graph found a GPU. A graph does not count for a call that has another
    GPU there. Beside other threads, reaching the limit stops the compiles of that GPU alone.
Assumes: a graph's GPU shows in a tensor, a torch.device or a string such as "cuda:1" that dynamo guards.
"""

import dataclasses
import re
import weakref
from typing import Any

import torch
from torch._dynamo import cache_size, convert_frame, guards
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

from ..editing.edits import Edits
from ..services import compiles, threads
from ..services.compiles import cache_entries, cache_region

# By a graph's guard manager: for each of its GPUs, dynamo's source for a value that is on it.
_places: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
# Likewise, for the graphs of GPUs that have reached the limit: the region of the cache in which they did.
_at_the_limit: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def apply(edits: Edits) -> None:
    edits.needs(compiles.apply)
    edits.listen(compiles.on_frame, _if_stopped)
    edits.listen(compiles.on_result, _stop_one_gpu)
    finding = "...\n_guard.limit_per_gpu.find_gpus(self.guard_manager, builder)"
    edits.rewrite(guards, "CheckFunctionManager.compile_check_fn", finding)
    own = "if cache_entry and _guard.limit_per_gpu.is_elsewhere(cache_entry, frame): return False\n..."
    edits.rewrite(cache_size, "_has_same_id_matched_objs", own)
    accumulated = {"exceeds_recompile_limit(": "_guard.limit_per_gpu.exceeds(cache_size, compile_id, frame)"}
    edits.rewrite(convert_frame, "_compile", accumulated)


def _gpu_of(value: Any) -> str | None:
    if issubclass(type(value), torch.Tensor):
        with torch._C.DisableTorchFunction():
            value = value.device
    if type(value) is torch.device and value.type != "cpu" and value.index is not None:
        return str(value)
    return value if type(value) is str and re.fullmatch(r"(cuda|xpu):\d+", value) else None


def find_gpus(manager: Any, builder: Any) -> None:
    sources = [guard.originating_source for guard in builder.check_fn_manager.output_graph.guards]
    places = {_gpu_of(builder.src_get_value_cache.get(source)): source for source in sources}
    if found := {gpu: source for gpu, source in places.items() if gpu}:
        _places[manager] = found


def _gpus_in(frame: Any, entry: Any) -> dict[str, str | None]:
    """For each GPU of a cached graph, the one that this call has in the same place."""
    found = {}
    for gpu, source in _places.get(entry.guard_manager, {}).items():
        try:
            scope = {"L": frame.f_locals, "G": frame.f_globals}
            found[gpu] = _gpu_of(source.get_value(scope, dict(guards._get_closure_vars()), {}))
        except Exception:  # this call's arguments have another structure
            found[gpu] = None
    return found


def is_elsewhere(entry: Any, frame: Any) -> bool:
    return any(mine not in (None, theirs) for theirs, mine in _gpus_in(frame, entry).items())


def _is_here(entry: Any, frame: Any) -> bool:
    found = _gpus_in(frame, entry)
    return bool(found) and all(mine == theirs for theirs, mine in found.items())


def exceeds(size: Any, compile_id: Any, frame: Any) -> Any:
    """Other GPUs' graphs do not count towards accumulated_recompile_limit either."""
    if frame and _places and (others := sum(is_elsewhere(entry, frame) for entry in cache_entries(frame))):
        totals = {name: count - others for name, count in vars(size).items() if "same_id" not in name}
        size = dataclasses.replace(size, **totals)
        compile_id = dataclasses.replace(compile_id, frame_compile_id=compile_id.frame_compile_id - others)
    return convert_frame.exceeds_recompile_limit(size, compile_id)


def _stop_one_gpu(result: Any, frame: Any) -> None:
    """At the limit, torch would mark the function never to compile again, whatever the GPU."""
    if result.frame_exec_strategy.cur_action == FrameAction.RUN_ONLY and threads.has_others():
        for entry in cache_entries(frame):
            if _is_here(entry, frame):
                _at_the_limit[entry.guard_manager] = cache_region()
                result.apply_to_code = False


def _if_stopped(frame: Any) -> Any:
    """This comes before dynamo's lock, so that an uncompiled call does not wait for others' compiles."""
    for entry in cache_entries(frame) if _at_the_limit else ():
        if _at_the_limit.get(entry.guard_manager) == cache_region() and _is_here(entry, frame):
            uncompiled = FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.RUN_ONLY)
            return ConvertFrameReturn(uncompiled, apply_to_code=False)
    return None
