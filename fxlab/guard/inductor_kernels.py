"""A compile no longer empties the launchers of a kernel that another thread is about to launch.

Graphs share Inductor's CachingAutotuner objects. To cache one, a compile strips it, copies it and
restores it. Here it strips a twin. Tested with stand-in launchers; this has not run on a GPU.
"""

from typing import Any

from .edits import Edits
from .import_hook import once_imported
from .rewriting import BODY, rewrite


def apply(edits: Edits) -> None:
    once_imported(edits, "torch._inductor.triton_bundler", _patch)


def _patch(edits: Edits, triton_bundler: Any) -> None:
    on_a_twin = {BODY: "kernel = _guard_twin(kernel)\n..."}
    rewrite(edits, triton_bundler, "TritonBundler.put_static_autotuner", on_a_twin, _guard_twin=_twin)


def _twin(kernel: Any) -> Any:
    """Not copy.copy(), which would go through the very pickling that needs a stripped kernel."""
    twin = object.__new__(type(kernel))
    vars(twin).update(vars(kernel))
    return twin
