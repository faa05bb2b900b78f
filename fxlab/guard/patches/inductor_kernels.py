"""Threads can cache, tune and launch one of Inductor's GPU kernels at the same time.

Torch: graphs share each kernel's CachingAutotuner. To cache it, a compile strips its launchers, copies it
    and restores them. Its first launch times several launchers, and from 2.13 unloads the losers.
Fails: a launch finds no launcher, or runs one that another thread's first launch has just unloaded.
Change: a compile strips a twin. Each step of a kernel's tuning takes a lock, and looks again inside it.
Assumes: run() starts every such step. Tested with stand-in launchers; this has not run on a GPU.
"""

import ast
import inspect
import textwrap
from typing import Any

from ..editing.edits import Edits
from ..editing.templates import inside
from ..services.waits import TimedLock

# One for all kernels: a lock on a kernel would not survive its pickling, and timings need a quiet GPU anyway.
tuning = TimedLock("another thread's tuning of a kernel", seconds=600)


def apply(edits: Edits) -> None:
    on_a_twin = "kernel = _guard.inductor_kernels.twin_of(kernel)\n..."
    edits.rewrite("torch._inductor.triton_bundler", "TritonBundler.put_static_autotuner", on_a_twin)

    def lock_each_step(heuristics: Any) -> None:
        # Coordinate descent, and from 2.13 the tuning of combo kernels, follow the choice of a launcher.
        run = ast.parse(textwrap.dedent(inspect.getsource(heuristics.CachingAutotuner.run)))
        tests = [f"if {ast.unparse(node.test)}:" for node in ast.walk(run) if isinstance(node, ast.If)]
        steps = ["if len(self.launchers) != 1:", *(test for test in tests if "found_by_" in test)]
        locked = textwrap.indent(inside("waits.Holding(_guard.inductor_kernels.tuning)", "_holding"), " ")
        edits.rewrite(heuristics, "CachingAutotuner.run", {step: f"{step}\n{locked}" for step in steps})

    edits.once_imported("torch._inductor.runtime.triton_heuristics", lock_each_step)


def twin_of(kernel: Any) -> Any:
    """Not copy.copy(), which would go through the very pickling that needs a stripped kernel."""
    twin = object.__new__(type(kernel))
    vars(twin).update(vars(kernel))
    return twin
