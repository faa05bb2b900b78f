"""Keep what a compile or an FX trace does to torch away from other threads.

    import fxlab.guard
    fxlab.guard.install()

Needs only torch and the standard library. Each patch is a file in patches/, and explains itself in its
docstring. diff() shows what the patches have done to the installed torch.
"""

import functools
import importlib
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from .editing import review
from .editing.edits import Edits, owners
from .editing.errors import CannotApply, NotNeeded
from .services import waits  # noqa: F401 - it is read through _first_copy()

# Written here, so that a copy of this folder says which release it came from.
__version__ = "0.4.0"
__all__ = ["CannotApply", "diff", "install", "status", "uninstall", "waits_given_up"]

# A patch comes after those that it needs.
_PATCHES = (
    "tracing_flag",
    "module_calls",
    "take_turns",
    "compiling_flag",
    "node_meta",
    "shared_generator",
    "random_state",
    "config_layers",
    "duplicate_compiles",
    "global_settings",
    "stale_graphs",
    "checkpoints",
    "limit_per_gpu",
    "export_isolation",
    "anomaly_mode",
    "fullgraph_count",
    "export_load",
    "dynamo_flags",
    "graph_inputs",
    "triton_autotuner",
    "inductor_kernels",
    "cuda_graphs",
    "cuda_graph_steps",
    "device_guard",
)
_NEEDS = {
    # Without its own flag, a thread would still take another thread's trace for its own.
    "module_calls": ["tracing_flag"],
    "take_turns": ["tracing_flag"],
    # A thread waits for an export by queueing behind it.
    "export_isolation": ["take_turns", "tracing_flag"],
}
# A process may hold several copies of this folder. The first to be installed does the work of them all.
_FIRST_COPY = "the installed copy of fxlab.guard"


class PatchStatus(NamedTuple):
    state: Literal["applied", "not needed", "cannot apply", "not installed"]
    reason: str


# Why each patch that was asked for has no edits. A patch is "applied" exactly while it owns its edits.
_left_out: dict[str, PatchStatus] = {}


def install(
    *,
    only: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    strict: bool = False,
    own_rng: bool = False,
    release_gil: bool = False,
) -> None:
    """Patch torch. Call it before your threads start. A later call can add patches, and removes none.

    Args:
        only: the patches to apply, by their names in status(), with any that they need. By default, all.
        skip: patches to leave out, together with those that need them.
        strict: raise CannotApply, instead of warning, if a patch does not fit this torch.
        own_rng: give each thread but the main one its own random generator on the CPU.
        release_gil: let other threads run during Inductor's CPU kernels.

    Raises:
        ValueError: for an unknown name. Whenever install() raises, it has changed nothing.

    Example:
        fxlab.guard.install(skip=["cuda_graphs"], own_rng=True)
    """
    wanted = _known(_PATCHES if only is None else only)
    unwanted = _known(skip)
    wanted += [needed for name in wanted for needed in _NEEDS.get(name, ())]
    names = [name for name in _PATCHES if name in wanted and name not in unwanted]
    if own_rng:
        names.append("own_rng")
    if release_gil:
        names.append("release_gil")
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 11):
        reason = f"needs torch 2.11 or later, and this is torch {torch.__version__}"
        _complain(f"{reason}: nothing is guarded", strict)
        _left_out.update(dict.fromkeys(names, PatchStatus("cannot apply", reason)))
        return
    from torch._dynamo import convert_frame

    # Dynamo's lock keeps out both a second install and a compile that is halfway through.
    with convert_frame.compile_lock:
        first = sys.modules.setdefault(_FIRST_COPY, _first_copy())
        if first.__name__ != __name__:
            first.install(only=wanted, skip=unwanted, strict=strict, own_rng=own_rng, release_gil=release_gil)
            return
        new = [name for name in names if name not in status() or status()[name].state == "not installed"]
        try:
            for name in new:
                _apply(name, strict)
            for name in names if strict else ():
                if status()[name].state == "cannot apply":  # in an earlier call
                    _complain(f"cannot apply {name}: {status()[name].reason}", strict)
        except BaseException:
            _remove(new)
            raise


def uninstall() -> None:
    """Put back everything that install() changed. Call uninstall() while no other thread uses torch."""
    first, names = _first_copy(), list(status())
    try:
        first._remove(names)
    finally:
        first._remove(names)  # if Ctrl-C cut that short, half a patch must not stay
        sys.modules.pop(_FIRST_COPY, None)


def status() -> dict[str, PatchStatus]:
    """Return each patch's state and the reason for it, by name. Options are listed once they are on.

    Example:
        fxlab.guard.status()["module_calls"].state  # "applied"
    """
    if _first_copy().__name__ != __name__:
        return _first_copy().status()
    found = (
        dict.fromkeys(_PATCHES, PatchStatus("not installed", "install() has not asked for it")) | _left_out
    )
    for name in (*_PATCHES, "own_rng", "release_gil"):
        if _module_of(name) in owners:
            summary = (sys.modules[_module_of(name)].__doc__ or "").partition("\n")[0]
            found[name] = PatchStatus("applied", summary)
    return found


def diff() -> str:
    """Return a table of the patches and services, and then a diff of every change that each has made.

    Example:
        print(fxlab.guard.diff())
    """
    return review.describe() if _first_copy().__name__ == __name__ else _first_copy().diff()


def waits_given_up() -> int:
    """Return how often a thread has stopped waiting for one of the guard's locks, and gone on unprotected."""
    return len(_first_copy().waits.given_up)


def _first_copy() -> Any:
    return sys.modules.get(_FIRST_COPY, sys.modules[__name__])


def _known(names: Iterable[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in _PATCHES]:
        raise ValueError(f"unknown patch {unknown[0]!r}; choose from: {', '.join(_PATCHES)}")
    return names


def _module_of(name: str) -> str:
    return f"{__name__}.patches.{name}"


def _apply(name: str, strict: bool) -> None:
    for needed in _NEEDS.get(name, ()):
        state = status()[needed].state
        if state == "cannot apply":
            return _failed(name, strict, CannotApply(f"it needs {needed}"))
        if state == "not installed":
            _left_out[name] = PatchStatus(state, f"it needs {needed}, which was left out")
            return None
    try:
        patch = importlib.import_module(_module_of(name))
    except (AttributeError, ImportError) as why:
        return _failed(name, strict, why)
    edits = Edits(patch.__name__, functools.partial(_failed, name, strict))
    edits.needed.update(map(_module_of, _NEEDS.get(name, ())))
    try:
        edits.run(patch.apply)
    except NotNeeded as why:
        edits.undo()
        _left_out[name] = PatchStatus("not needed", str(why))
    except (CannotApply, AttributeError, ImportError, OSError) as why:
        edits.fail(why)
    return None


def _failed(name: str, strict: bool, why: Exception) -> None:
    """During install(), or later if the patch has waited for one of torch's modules to be imported."""
    _left_out[name] = PatchStatus("cannot apply", f"this torch differs from what the patch expects: {why}")
    _complain(f"cannot apply {name}: {_left_out[name].reason}", strict)


def _complain(problem: str, strict: bool) -> None:
    if strict:
        raise CannotApply(f"fxlab.guard {problem}")
    warnings.warn(f"fxlab.guard {problem}", RuntimeWarning, stacklevel=3)


def _remove(names: list[str]) -> None:
    for name in reversed(names):
        _left_out.pop(name, None)
        if edits := owners.get(_module_of(name)):
            edits.undo()
