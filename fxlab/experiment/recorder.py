"""`fxlab record`: run slow experiments so that a timeout, a hang or Ctrl-C loses at most one of them."""

from __future__ import annotations

import contextlib
import itertools
import math
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import FxlabError, file_errors
from ..paths import shipped
from ..remedies import REMEDIES
from ..results import Result, Results, load
from ..results.showing import say
from ..tools.triage.signatures import signature_of
from .batch import as_list
from .catalogue import FOR_GPUS, SLOW, find
from .hazards import HAZARDS
from .scripts import cases
from .shipped_results import file_name
from .workbench import STUDY_SECONDS, Workbench

STOPPING_SECONDS = 12  # kept back from the time allowed, for ending the children
HANG_SECONDS = 240

Recordings = Mapping[str, Callable[[Workbench], Results]]


class OutOfTime(BaseException):
    """Not an Exception, so that nothing takes it for an experiment's failure."""


def named(names: Sequence[str]) -> Recordings:
    return {name: find(name) for name in names or FOR_GPUS}


def record(recordings: Recordings, folder: Path, device: str, minutes: float | None) -> list[str]:
    """Returns the names that are still to do. Those already complete in the folder are left as they are."""
    left = list(recordings)
    with contextlib.suppress(OutOfTime), _time_limit(minutes):
        lab = Workbench("full", device)
        with file_errors(f"cannot write to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        journals = [_Journal(folder / file_name(name, lab.device), name, lab) for name in recordings]
        # Steps that failed in an earlier run go last, or one that always hangs could use up every run.
        again = [journal for journal in journals if journal.failed]
        for journal, retrying in [*((each, False) for each in journals), *((each, True) for each in again)]:
            if not journal.complete:
                say(f"{'trying again what failed in' if retrying else 'recording'} {journal.name}")
                journal.run(recordings[journal.name], retrying)
            if journal.complete and journal.name in left:
                say(f"{journal.name} is complete, in {journal.path}")
                left.remove(journal.name)
    if left:
        say(f"a step failed, or it is out of time; the same command goes on with: {', '.join(left)}")
    return left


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


def has_failed(result: Result) -> bool:
    """Whether the experiment itself went wrong. A crash that it set out to show is a result."""
    if result.get("script") in cases() or result.get("hazard") == "device-guard":
        return False
    if result.outcome != "crash":
        return result.outcome in ("hang", "killed") or (result.outcome == "invalid" and "cut_short" in result)
    should_survive = result.get("remedy", "guard") in ("guard", "processes") and "without" not in result
    if should_survive or "CUDA" in result.detail:
        return True
    return not ("hazard" in result or "study" in result or signature_of(result.detail))


class _Journal:
    """An unfinished recording lists its steps, so that running it again can skip those that went well."""

    def __init__(self, path: Path, name: str, lab: Workbench) -> None:
        self.path, self.name, self.lab = path, name, lab
        stored = load(path) if path.exists() else lab.gather([])
        if path.exists() and not stored.command.startswith(("fxlab record", "python -m fxlab")):
            raise FxlabError(f"{path} is not a recording; move it, or name another folder")
        rest = iter(stored)
        self._steps = [(key, [*itertools.islice(rest, n)]) for key, n in stored.header.get("steps", [])]
        self.failed = any(map(has_failed, stored))
        self.complete = path.exists() and "steps" not in stored.header and not self.failed
        if not self.complete and any(
            stored.environment.get(k) != lab.environment[k] for k in ("torch_build", "gpus")
        ):
            raise FxlabError(f"{path} was begun on another torch or GPU; delete it, or name another folder")

    def run(self, make: Callable[[Workbench], Results], retrying: bool) -> None:
        self._earlier, self._steps, self._retrying = self._steps, [], retrying
        results = make(_Journalled(self, self.lab.device))
        self.complete = not any(has_failed(result) for _, step in self._steps for result in step)
        self._save(results) if self.complete else self._save_steps()

    def step(self, key: str, run: Callable[[], Iterable[Result]]) -> list[Result]:
        stored = next((step for step in self._earlier if step[0] == key), None)
        is_new = stored is None or (self._retrying and any(map(has_failed, stored[1])))
        results = stored[1] if stored and not is_new else [*map(_slim, run())]
        self._earlier = [step for step in self._earlier if step is not stored]
        self._steps.append((key, results))
        if is_new:
            for result in results:
                _announce(result)
            self._save_steps()
        return results

    def _save_steps(self) -> None:
        steps = self._steps + self._earlier
        counts = [(key, len(results)) for key, results in steps]
        self._save([result for _, results in steps for result in results], interrupted=True, steps=counts)

    def _save(self, results: Iterable[Result], **unfinished: Any) -> None:
        command = f"fxlab record {self.name} --device {self.lab.device}"
        header = {"kind": "study", **getattr(results, "header", {}), "command": command, **unfinished}
        Results(results, environment=self.lab.environment, header=header).save(self.path)


def _announce(result: Result) -> None:
    subject = next(filter(None, (result.get(key) for key in ("hazard", "script", "study", "arm"))), "")
    say(f"  {subject} ({result.get('remedy', 'none')}): {result.outcome}")
    if has_failed(result):
        last_lines = [line for text in result.tracebacks.values() for line in text.splitlines()[-8:]]
        say("\n    ".join([f"  this step failed: {result.detail}", *last_lines]))


def _slim(result: Result) -> Result:
    """An expected crash on a CPU is a run away, and its tracebacks are too large to ship by the thousand."""
    unwanted = ["printed"] + ["tracebacks"] * (result.get("device") != "cuda" and not has_failed(result))
    unwanted += ["timeline"] * ("workload" not in result)
    return Result({key: value for key, value in result.items() if key not in unwanted})


class _Journalled(Workbench):
    def __init__(self, journal: _Journal, device: str, torch: str | None = None) -> None:
        super().__init__("full", device, torch)
        self._journal = journal

    def on(self, torch: str) -> Workbench:
        return _Journalled(self._journal, "cpu", torch)

    def _step(self, run: Any, *args: Any, timeout: float, jobs: int = 1, **options: Any) -> list[Result]:
        """Even if all of the step's `jobs` hang, it ends in time to be saved."""
        named = [arg.name if isinstance(arg, Path) else arg for arg in args]
        given = sorted(pair for pair in options.items() if pair[0] != "cache_folder")

        def run_in_time() -> list[Result]:
            seconds_left = signal.getitimer(signal.ITIMER_REAL)[0] or math.inf
            allowed = min(timeout, 0.9 * seconds_left / jobs)
            found = run(*args, timeout=allowed, **options)
            results = found if isinstance(found, list) else [found]
            for result in results:
                if allowed < timeout and result.outcome in ("hang", "invalid"):
                    result.update(cut_short=True, detail=f"{result.detail} (cut short to fit --minutes)")
            return results

        return self._journal.step(f"{self.torch} {run.__name__} {named} {given}", run_in_time)

    def run(self, *args: Any, **options: Any) -> Result:
        return self._step(super().run, *args, **{"timeout": 60, **options})[0]

    def script(self, *args: Any, **options: Any) -> Result:
        return self._step(super().script, *args, **{"timeout": 60, **options})[0]

    def study(self, *args: Any, **options: Any) -> Result:
        timeout = HANG_SECONDS if self.device == "cuda" else STUDY_SECONDS
        return self._step(super().study, *args, **{"timeout": timeout, **options})[0]

    def matrix(self, hazards: Any = None, remedies: Any = None, **options: Any) -> Results:
        pairs = itertools.product(as_list("hazard", hazards, HAZARDS), as_list("remedy", remedies, REMEDIES))
        return self.gather((self.run(*pair, **options) for pair in pairs), "matrix")

    def bench(
        self, arms: Iterable[Any], repeat: int = 1, timeout: float = HANG_SECONDS, **settings: Any
    ) -> Results:
        """The arms of one repeat take turns, so they are one step."""
        arms, bench, first = list(arms), super().bench, settings.pop("seed", 0)
        limits: dict[str, Any] = {"timeout": timeout, "jobs": len(arms)}
        steps = (self._step(bench, arms, seed=first + n, **limits, **settings) for n in range(repeat))
        return self.gather(itertools.chain.from_iterable(steps), "bench")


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
