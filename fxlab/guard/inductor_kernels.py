"""Threads can cache, tune and launch one of Inductor's GPU kernels at the same time.

Torch: graphs share each kernel's CachingAutotuner. To cache it, a compile strips its launchers, copies it
    and restores them. Its first launch times several launchers, and from 2.13 unloads the losers.
Fails: a launch finds no launcher, or runs one that another thread's first launch has just unloaded.
Change: a compile strips a twin. A first launch takes a lock, and looks again inside it.
Assumes: a kernel with one launcher is tuned. Tested with stand-in launchers; this has not run on a GPU.
"""

from typing import Any

from .edits import Edits
from .import_hook import rewrite_later
from .rewriting import BODY
from .waits import TimedLock

# One for all kernels: a lock on a kernel would not survive its pickling, and timings need a quiet GPU anyway.
_tuning = TimedLock("another thread's tuning of a kernel", seconds=600)


def apply(edits: Edits) -> None:
    on_a_twin = {BODY: "kernel = _guard_twin(kernel)\n..."}
    bundler, heuristics = "torch._inductor.triton_bundler", "torch._inductor.runtime.triton_heuristics"
    rewrite_later(edits, bundler, "TritonBundler.put_static_autotuner", on_a_twin, _guard_twin=_twin)
    untuned = "if len(self.launchers) != 1:"
    locked = {untuned: f"{untuned}\n with _guard_tuning.held(): ..."}
    rewrite_later(edits, heuristics, "CachingAutotuner.run", locked, _guard_tuning=_tuning)


def _twin(kernel: Any) -> Any:
    """Not copy.copy(), which would go through the very pickling that needs a stripped kernel."""
    twin = object.__new__(type(kernel))
    vars(twin).update(vars(kernel))
    return twin
