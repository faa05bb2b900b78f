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

from ..editing.edits import Edits


class _Mine(threading.local):
    def __init__(self) -> None:
        self.steps = SimpleNamespace(calls=0, marks=0)  # marks count down, as torch's do


mine = _Mine()


class Counter(int):
    """Torch's own counter, which now also notes who adds to it. Only users of CUDA graphs pay for that."""

    def __add__(self, count: int) -> int:
        mine.steps.calls += count
        return Counter(int(self) + count)


def apply(edits: Edits) -> None:
    def patch(trees: Any) -> None:
        tracker = mutation_guard.GenerationTracker
        tracker.generation = Counter(tracker.generation)
        edits.on_undo(lambda: setattr(tracker, "generation", int(tracker.generation)))
        edits.described.append("replaces GenerationTracker.generation with an int that knows who adds to it")
        counting = "...\nGenerationTracker.generation = _guard.cuda_graph_steps.Counter(0)"
        edits.rewrite(mutation_guard, tracker.clear.__qualname__, counting)
        edits.rewrite(trees, "mark_step_begin", "_guard.cuda_graph_steps.mine.steps.marks -= 1\n...")
        own = {"self.get_curr_generation()": "_guard.cuda_graph_steps.own_step(self, ...)"}
        for method in ("update_generation", "in_new_torch_compile_invocation"):
            edits.rewrite(trees, f"CUDAGraphTreeManager.{method}", own)

    edits.once_imported("torch._inductor.cudagraph_trees", patch)


def own_step(manager: Any, shared_step: int) -> int:
    # The manager keeps its thread's counts, because a backward asks from autograd's device thread.
    steps = vars(manager).setdefault("_guard_steps", mine.steps)
    return steps.calls if shared_step >= 0 else steps.marks or shared_step
