"""`fxlab record`: run slow experiments, each into a file of its own, and skip those that are there."""

from __future__ import annotations

import contextlib
import math
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ..errors import FxlabError, file_errors
from ..paths import shipped
from ..results import Result, Results, load
from ..results.showing import say
from ..tools.triage.signatures import signature_of
from .catalogue import FOR_GPUS, SLOW, find
from .shipped_results import file_name
from .studies import SHARED_GPU_REFUSAL
from .workbench import Workbench

STOPPING_SECONDS = 12  # kept back from the time allowed, for ending the children

Experiment = Callable[[Workbench], Results]


class OutOfTime(BaseException):
    """Not an Exception, so that nothing takes it for an experiment's failure."""


def named(names: Sequence[str]) -> dict[str, Experiment]:
    """The slow experiments with these `names`; by default, those that a GPU can add."""
    return {name: find(name) for name in names or FOR_GPUS}


def record(
    recordings: Mapping[str, Experiment], folder: Path, device: str, minutes: float | None
) -> list[str]:
    """Make those of the `recordings` that `folder` lacks, on `device`, within `minutes`.

    Returns the names that are still to do.
    """
    left = list(recordings)
    with contextlib.suppress(OutOfTime), _time_limit(minutes):
        lab = Workbench("full", device)
        with file_errors(f"cannot write to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        paths = {name: folder / file_name(name, lab.device) for name in recordings}
        left = [name for name in left if not _is_complete(paths[name])]
        # What was begun before goes last, or an experiment that always hangs could use up every run.
        for name in sorted(left, key=lambda name: paths[name].with_suffix(".begun").exists()):
            say(f"recording {name}")
            paths[name].with_suffix(".begun").touch()
            if _save(recordings[name](lab), paths[name], f"fxlab record {name} --device {lab.device}"):
                say(f"{name} is complete, in {paths[name]}")
                paths[name].with_suffix(".begun").unlink()
                left.remove(name)
    if left:
        say(f"a step failed, or it is out of time; the same command goes on with: {', '.join(left)}")
    return left


def _is_complete(path: Path) -> bool:
    if not path.exists():
        return False
    stored = load(path)
    if not stored.command.startswith(("fxlab record", "python -m fxlab")):
        raise FxlabError(f"{path} is not a recording; move it, or name another folder")
    return not stored.header.get("interrupted")


def _save(results: Results, path: Path, command: str) -> bool:
    """Returns whether all went well. If not, the file is marked as unfinished, to be made again next time."""
    results.header["command"] = command
    for result in results:
        if _has_failed(result):
            results.header["interrupted"] = True
            say("\n".join([f"this step failed: {result.detail}", *result.tracebacks.values()]))
        elif result.get("device") != "cuda":
            result.pop("tracebacks", None)  # too large to ship by the thousand, and only a run away
        if "workload" not in result:
            result.pop("timeline", None)
    results.save(path)
    return "interrupted" not in results.header


def _has_failed(result: Result) -> bool:
    """Whether the experiment itself went wrong. A crash that it set out to show is a result."""
    # A use of freed memory can end in any way, and so can the script of a bug, which has `lines` in torch.
    if result.get("hazard") == "device-guard" or "lines" in result:
        return False
    if result.get("outcome") != "crash":
        return result.get("outcome") in ("hang", "killed")
    if SHARED_GPU_REFUSAL in result.detail:
        return False
    if result.get("remedy", "guard") in ("guard", "processes") or "CUDA" in result.detail:
        return True
    return not ("hazard" in result or signature_of(result.detail))


@contextlib.contextmanager
def _time_limit(minutes: float | None) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime

    if minutes is not None and not 0 < minutes < math.inf:
        raise FxlabError(f"minutes must be a number above 0, not {minutes}")
    before = signal.signal(signal.SIGALRM, stop)
    seconds = 60 * (minutes or 0)
    signal.setitimer(signal.ITIMER_REAL, max(seconds - STOPPING_SECONDS, seconds / 2))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def replace_shipped(names: list[str]) -> str | None:
    """`make record`: record `names` again, or all of the CPU's, in data/results. Returns what went wrong."""
    try:
        wanted = named(names or [name for name in SLOW if name not in FOR_GPUS])
    except FxlabError as error:
        return f"fxlab: {error}"
    with tempfile.TemporaryDirectory() as fresh:
        for name, make in wanted.items():
            if record({name: make}, Path(fresh), "auto", None):
                return f"fxlab: {name} had a failed step, so the shipped recording stays"
            shutil.copytree(fresh, shipped("data") / "results", dirs_exist_ok=True)
    return None


if __name__ == "__main__":
    sys.exit(replace_shipped(sys.argv[1:]))
