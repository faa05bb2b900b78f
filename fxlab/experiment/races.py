"""fxlab.run and fxlab.matrix: forced races, each in a process of its own."""

from __future__ import annotations

import functools
import itertools
import os
import platform
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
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
NOT_RUN = {"outcome": "invalid", "detail": "not run: this remedy hangs on one thread too", "waited": False}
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
        remedy_options: keyword arguments for the remedy.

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
    varied = {"hazard": hazard, "device": device, "when": when, "one_thread": one_thread}
    options = remedy_options or {}
    arguments = {**varied, "remedy": sendable(remedy, runner), "patience": timeout / 4, "options": options}
    call = functools.partial(runner.call, ENTRY, timeout=timeout, fresh=fresh or when == "before-import")
    is_users = remedy not in REMEDIES
    found = call(arguments, show_prints=is_users)
    # nested-trace is meant to raise, so a trace that is not meant to takes its place.
    alone = {"one_thread": True, "hazard": "trace-vs-module" if hazard == "nested-trace" else hazard}
    if is_users and _is_its_own_error(remedy, found, lambda: call(arguments | alone)):
        found.update(
            outcome="invalid", remedy_raised=True, detail=f"the remedy itself raised: {found.detail}"
        )
    named = {"hazard": hazard, "remedy": remedy_name(remedy)}
    return Result({**named, "waited": False, **found, **varied, **options})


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
    listed = as_list("remedy", remedies, REMEDIES)
    pairs = list(itertools.product(as_list("hazard", hazards, HAZARDS), listed))
    for pair in pairs:
        _validate(*pair)
    require_count("repeat", repeat)
    runners = [
        runner_for(version, path)
        for version in as_list("torch version", torch, [None])
        for path in as_list("interpreter", python, [None])
    ]
    for runner in runners:  # a bad one fails before any work is done
        resolve(device, len(runner.environment["gpus"]))
    trials = list(itertools.product(runners, pairs, range(repeat)))
    stuck = []  # a user's remedy that hangs by itself would take the whole timeout at every hazard

    def results() -> Iterator[Result]:
        for runner, (hazard, remedy), _ in trials:
            attempt = functools.partial(run, remedy=remedy, python=runner.python, device=device)
            if (runner, remedy) in stuck:
                found = runner.result({"hazard": hazard, "device": device, **NOT_RUN}, 0)
            else:
                found = attempt(hazard, timeout=timeout)
            yield Result(found, remedy=remedy_name(remedy, among=listed))
            if found.outcome == "hang" and remedy not in REMEDIES:
                control = attempt("compile-vs-call", one_thread=True, timeout=timeout / 4)
                if control.outcome == "hang":
                    stuck.append((runner, remedy))

    return collect(results(), len(trials), runners[0].environment, "matrix", progress)


def _is_its_own_error(remedy: RemedyLike, found: Result, control: Callable[[], Result]) -> bool:
    """A race's error starts in torch, and may pass through the remedy. Its own starts nearer to it, or
    needs no threads."""
    from ..tools.triage.signatures import signature_of

    if found.outcome not in ("crash", "wrong") or not found.tracebacks:
        return found.outcome == "invalid" and bool(found.tracebacks)
    if signature_of(found.detail):
        return False
    own = {*map(scrub, _files_of(remedy))}
    for text in found.tracebacks.values():
        stack = re.findall(r'File "(.*)", line', text.partition("from user code")[0])
        its_or_torchs = [file for file in stack if file in own or file.startswith("torch/")]
        if own.intersection(its_or_torchs[-1:]):
            return True
    return control().outcome == "crash"


def _files_of(remedy: RemedyLike) -> set[str]:
    if not callable(remedy):
        return {_path(remedy)}
    from ..processes.pickling import files_of

    return files_of(remedy)


def _path(file: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(file))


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
    elif not os.path.isfile(_path(remedy)):
        raise FxlabError(f"cannot open the remedy {str(remedy)!r}: no such file")


def takes_functions(runner: Runner) -> bool:
    """A pickled function holds bytecode, which differs between Python's minor versions."""
    return tuple(runner.environment["python"].split(".")[:2]) == platform.python_version_tuple()[:2]


def remedy_name(remedy: RemedyLike, among: Sequence[RemedyLike] = ()) -> str:
    """Different remedies `among` these never share a name, or a grid would merge their rows."""
    name = _name(remedy)
    namesakes = [other for other in [*among, remedy] if _name(other) == name]
    place = namesakes.index(remedy)
    return f"{name} ({place + 1})" if place else name


def _name(remedy: RemedyLike) -> str:
    if isinstance(remedy, functools.partial):
        keywords = [f"{name}={reprlib.repr(value)}" for name, value in remedy.keywords.items()]
        return f"{_name(remedy.func)}({', '.join([*map(reprlib.repr, remedy.args), *keywords])})"
    if callable(remedy):
        return getattr(remedy, "__name__", type(remedy).__name__)
    path = Path(remedy)
    return path.name if path.stem in (*REMEDIES, "processes") else path.stem  # guard.py is not our guard


def sendable(remedy: RemedyLike, runner: Runner) -> str | bytes:
    _validate_remedy(remedy)
    if not callable(remedy):
        return str(remedy) if remedy in REMEDIES else _path(remedy)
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
