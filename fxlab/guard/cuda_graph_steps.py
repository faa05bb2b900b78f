"""Another thread's compiled call no longer ends this thread's CUDA graph step.

Torch: CUDA graph trees reuse a step's output buffers once the next step begins. A step begins at every
    compiled call, or at every cudagraph_mark_step_begin(), and one counter serves all threads.
Fails: between two graphs of one call, another thread makes a call. Live outputs are then overwritten.
Change: a tree counts only the calls and marks of the thread that first used it.
Assumes: trees are per thread. Only the decision has been tested; this has not run on a GPU.
"""

import threading
from types import SimpleNamespace
from typing import Any

from torch._dynamo import mutation_guard

from .edits import Edits
from .import_hook import once_imported
from .rewriting import BODY, rewrite


class _Mine(threading.local):
    def __init__(self) -> None:
        self.steps = SimpleNamespace(calls=0, marks=0)  # marks count down, as torch's do


_mine = _Mine()


class _Counter(int):
    """Torch's own counter, which now also notes who adds to it. Only users of CUDA graphs pay for that."""

    def __add__(self, count: int) -> int:
        _mine.steps.calls += count
        return _Counter(int(self) + count)


def apply(edits: Edits) -> None:
    def patch(trees: Any) -> None:
        tracker = mutation_guard.GenerationTracker
        tracker.generation = _Counter(tracker.generation)
        edits.on_undo(lambda: setattr(tracker, "generation", int(tracker.generation)))
        edits.described.append("replaces GenerationTracker.generation with an int that notes who adds to it")
        counting = {BODY: "...\nGenerationTracker.generation = _guard_counter(0)"}
        rewrite(edits, mutation_guard, tracker.clear.__qualname__, counting, _guard_counter=_Counter)
        marking = {BODY: "_guard_mine.steps.marks -= 1\n..."}
        rewrite(edits, trees, "mark_step_begin", marking, _guard_mine=_mine)
        own = {"self.get_curr_generation()": "_guard_own_step(self, ...)"}
        for method in ("update_generation", "in_new_torch_compile_invocation"):
            rewrite(edits, trees, f"CUDAGraphTreeManager.{method}", own, _guard_own_step=_own_step)

    once_imported(edits, "torch._inductor.cudagraph_trees", patch)


def _own_step(manager: Any, shared_step: int) -> int:
    # The manager keeps its thread's counts, because a backward asks from autograd's device thread.
    steps = vars(manager).setdefault("_guard_steps", _mine.steps)
    return steps.calls if shared_step >= 0 else steps.marks or shared_step
