"""Keep what a compile or an FX trace does to torch away from other threads.

    import fxlab.guard
    fxlab.guard.install()

Needs only torch and the standard library. See docs/guard.md for what it leaves open.
"""

from __future__ import annotations

import importlib
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Literal, NamedTuple

from . import rewriting
from .edits import CannotApply, Edits, NotNeeded, functions_in

__all__ = ["install", "status", "uninstall"]

# Each name is a module here with an apply(edits). The one that cannot be undone comes last.
_PATCHES = (
    "tracing_flag",
    "module_calls",
    "take_turns",
    "compiling_flag",
    "node_meta",
    "random_state",
    "config_layers",
    "duplicate_compiles",
    "global_settings",
    "anomaly_mode",
    "fullgraph_count",
    "export_load",
    "triton_autotuner",
    "inductor_kernels",
    "cuda_graphs",
    "device_guard",
)


class PatchStatus(NamedTuple):
    state: Literal["applied", "not needed", "cannot apply", "not installed"]
    reason: str


_edits: Edits | None = None
_status: dict[str, PatchStatus] = {}


def install() -> None:
    """Patch torch. Does nothing the second time; if it raises, torch is left as it was."""
    _install(_PATCHES)


def uninstall() -> None:
    """Put back every object that install() replaced. Call it while no thread uses torch."""
    global _edits
    edits, _edits = _edits, None
    if edits is not None:
        edits.undo()
    _status.clear()


def status() -> dict[str, PatchStatus]:
    """The state of each patch, by name, with the reason."""
    absent = PatchStatus("not installed", "install() has not been called")
    return {name: _status.get(name, absent) for name in _PATCHES}


def _install(names: Iterable[str]) -> None:
    global _edits
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 11):
        reason = f"needs torch 2.11 or later, and this is torch {torch.__version__}"
        _status.update(dict.fromkeys(names, PatchStatus("cannot apply", reason)))
        warnings.warn(f"fxlab.guard {reason}: nothing is guarded", RuntimeWarning, stacklevel=3)
        return
    from torch._dynamo import convert_frame

    # Dynamo's lock keeps out both a second install and a compile that is halfway through.
    with convert_frame.compile_lock:
        if _edits is not None:
            return
        edits = Edits()
        try:
            outcomes = {name: _apply(name, edits) for name in names}
            _hide_from_dynamo()
            for name, (state, reason) in outcomes.items():
                if state == "cannot apply":
                    warnings.warn(f"fxlab.guard cannot apply {name}: {reason}", RuntimeWarning, stacklevel=3)
        except BaseException:
            edits.undo()
            raise
        finally:
            rewriting.trees.clear()
        _edits = edits
        _status.update(outcomes)


def _apply(name: str, edits: Edits) -> PatchStatus:
    own = Edits()
    edits.on_undo(own.undo)
    try:
        patch = importlib.import_module(f"{__name__}.{name}")
        patch.apply(own)
    except NotNeeded as why:
        return PatchStatus("not needed", str(why))
    except (CannotApply, AttributeError, ImportError, OSError) as why:
        own.undo()
        return PatchStatus("cannot apply", f"this torch differs from what the patch expects: {why}")
    return PatchStatus("applied", (patch.__doc__ or "").partition("\n")[0])


def _hide_from_dynamo() -> None:
    """Or it would compile the guard's own functions, when compiled code happens to reach them."""
    from torch._dynamo.eval_frame import skip_code

    for module in [module for name, module in list(sys.modules.items()) if name.startswith(f"{__name__}.")]:
        for function in functions_in(module):
            if function.__globals__ is vars(module):
                for code in rewriting.nested_code(function.__code__):
                    skip_code(code)
