"""fxlab.run and fxlab.matrix: forced races, each in a process of its own."""

from __future__ import annotations

import itertools
import os
import platform
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..errors import FxlabError, require_choice, require_count
from ..processes.runner import Runner, runner_for
from ..remedies import MOMENTS, REMEDIES
from ..results import Result, Results
from ..results.privacy import scrub
from .batch import as_list, collect
from .dflash.devices import resolve
from .hazards import HAZARDS, NEED_NO_GPU

ENTRY = "experiment.hazards.trial:perform"
SENT_FILE = "<dynamic-code>"  # the file name that cloudpickle gives a function
RemedyLike = str | os.PathLike[str] | Callable[[], object]


def run(
    hazard: str,
    remedy: RemedyLike = "none",
    *,
    torch: str | None = None,
    python: str | os.PathLike[str] | None = None,
    device: str = "auto",
    when: str = "after-import",
    one_thread: bool = False,
    fresh: bool = False,
    timeout: float = 60,
    hazard_options: dict[str, Any] | None = None,
    remedy_options: dict[str, Any] | None = None,
) -> Result:
    """Force one race under one remedy, in a throwaway process, and return the result.

    Args:
        hazard: the race's id, such as "compile-vs-call".
        remedy: an id such as "guard", a function of no arguments that patches the process, or the path
            of a .py file whose install() does.
        torch, python: another release of torch, or another interpreter, to run on.
        device: "auto", "cpu" or "cuda".
        when: the moment at which the remedy is applied: "before-import", "after-import" or "after-wrap".
        one_thread: do the same work in turn on one thread, as a control.
        fresh: start a new interpreter, in place of a fork.
        timeout: seconds after which the run counts as hung.
        hazard_options, remedy_options: keyword arguments for the hazard, and for the remedy.

    Example:
        fxlab.run("compile-vs-call", "guard").outcome  # "ok"
    """
    _validate(hazard, remedy)
    require_choice("moment for `when`", when, MOMENTS)
    if not isinstance(timeout, (int, float)) or not timeout > 0:
        raise FxlabError(f"timeout must be a positive number of seconds, not {timeout!r}")
    runner = runner_for(torch, python)
    device = resolve(device, len(runner.environment["gpus"]))
    if hazard in NEED_NO_GPU:
        device = "cpu"  # which hides the host's GPUs from the experiment
    arguments = {
        "hazard": hazard,
        "remedy": sendable(remedy, runner),
        "when": when,
        "device": device,
        "patience": timeout / 4,
        "one_thread": one_thread,
        "hazard_options": hazard_options or {},
        "remedy_options": remedy_options or {},
    }
    fresh = fresh or when == "before-import"
    found = runner.call(ENTRY, arguments, timeout=timeout, fresh=fresh, printed=remedy not in REMEDIES)

    def control() -> Result:
        # nested-trace is meant to raise, so a trace that is not meant to takes its place.
        alone = {"one_thread": True, "hazard": "trace-vs-module" if hazard == "nested-trace" else hazard}
        return runner.call(ENTRY, {**arguments, **alone}, timeout=timeout, fresh=fresh)

    if remedy not in REMEDIES and _is_its_own_error(remedy, found, control):
        found.update(
            outcome="invalid", remedy_raised=True, detail=f"the remedy itself raised: {found.detail}"
        )
    varied = {
        "device": device,
        "when": when,
        "one_thread": one_thread,
        **(hazard_options or {}),
        **(remedy_options or {}),
    }
    return Result({"hazard": hazard, "remedy": remedy_name(remedy), "waited": False, **found, **varied})


def matrix(
    hazards: str | Iterable[str] | None = None,
    remedies: RemedyLike | Iterable[RemedyLike] | None = None,
    *,
    torch: str | Iterable[str] | None = None,
    python: str | os.PathLike[str] | Iterable[str] | None = None,
    device: str = "auto",
    repeat: int = 1,
    timeout: float = 60,
    progress: bool = False,
) -> Results:
    """Force every hazard under every remedy. After Ctrl-C, return the results that had finished.

    Args:
        hazards, remedies: one or several, as for run(). By default, all.
        torch, python: one or several other releases of torch, or other interpreters, to run on.
        device: "auto", "cpu" or "cuda".
        repeat: how many times to run each pair.
        timeout: seconds after which a run counts as hung.
        progress: report each run on standard error.

    Example:
        fxlab.plots.grid(fxlab.matrix(remedies=["none", "guard"]))
    """
    pairs = list(
        itertools.product(as_list("hazard", hazards, HAZARDS), as_list("remedy", remedies, REMEDIES))
    )
    for pair in pairs:
        _validate(*pair)
    require_count("repeat", repeat)
    runners = [
        runner_for(version, path)
        for version in as_list("torch version", torch, [None])
        for path in as_list("interpreter", python, [None])
    ]
    environments = [runner.environment for runner in runners]  # a bad one fails before any work is done
    for environment in environments:
        resolve(device, len(environment["gpus"]))
    trials = list(itertools.product(runners, pairs, range(repeat)))
    pending = (run(*pair, python=runner.python, device=device, timeout=timeout) for runner, pair, _ in trials)
    return collect(pending, len(trials), environments[0], "matrix", progress)


def _is_its_own_error(remedy: RemedyLike, found: Result, control: Callable[[], Result]) -> bool:
    """A race's error starts in torch, and may pass through the remedy. Its own starts nearer to it, or
    needs no threads."""
    from ..tools.triage.signatures import signature_of

    if found.outcome not in ("crash", "wrong") or not found.tracebacks:
        return found.outcome == "invalid" and bool(found.tracebacks)
    if signature_of(found.detail):
        return False
    stacks = [
        re.findall(r'File "(.*)", line', text.partition("from user code")[0])
        for text in found.tracebacks.values()
    ]
    own = {SENT_FILE, scrub(_file_of(remedy))}
    ours_or_torchs = [
        [file for file in files if file in own or file.startswith("torch/")] for files in stacks
    ]
    if any(own.intersection(files[-1:]) for files in ours_or_torchs):
        return True
    return control().outcome == "crash"


def _file_of(remedy: RemedyLike) -> str:
    if callable(remedy):
        from ..processes.pickling import file_of

        return file_of(remedy)
    return os.path.abspath(os.path.expanduser(remedy))


def _validate(hazard: str, remedy: RemedyLike) -> None:
    require_choice("hazard", hazard, HAZARDS)
    _validate_remedy(remedy)


def _validate_remedy(remedy: RemedyLike) -> None:
    if remedy == "processes":
        raise FxlabError("the remedy 'processes' has no threads to race; try it with `fxlab bench`")
    if callable(remedy):
        return
    if not str(remedy).endswith(".py"):
        require_choice("remedy", remedy, (*REMEDIES, "processes (for bench)", "FILE.py"))
    elif not os.path.isfile(_file_of(remedy)):
        raise FxlabError(f"cannot open the remedy {str(remedy)!r}: no such file")


def takes_functions(runner: Runner) -> bool:
    """A pickled function holds bytecode, which differs between Python's minor versions."""
    return tuple(runner.environment["python"].split(".")[:2]) == platform.python_version_tuple()[:2]


def remedy_name(remedy: RemedyLike) -> str:
    if callable(remedy):
        return getattr(remedy, "__name__", type(remedy).__name__)
    path = Path(remedy)
    return path.name if path.stem in (*REMEDIES, "processes") else path.stem  # guard.py is not our guard


def sendable(remedy: RemedyLike, runner: Runner) -> str | bytes:
    _validate_remedy(remedy)
    if not callable(remedy):
        return str(remedy) if remedy in REMEDIES else _file_of(remedy)
    from ..processes.pickling import send  # only a function needs cloudpickle

    if not takes_functions(runner):
        theirs = runner.environment["python"]
        raise FxlabError(
            f"a function cannot be sent from Python {platform.python_version()} to Python {theirs}"
        )
    try:
        return send(remedy)
    except Exception as error:
        raise FxlabError(
            f"{remedy_name(remedy)} cannot be sent to another process ({error}); make its state inside it"
        ) from error
