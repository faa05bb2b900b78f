"""`fxlab record`: run slow experiments so that a timeout, a hang or Ctrl-C loses at most one of them."""

from __future__ import annotations

import contextlib
import itertools
import math
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import FxlabError, file_errors
from ..experiment.batch import as_list
from ..hazards import HAZARDS
from ..remedies import REMEDIES
from ..results import Result, Results, load
from ..showing import say
from .experiments import Experiments

STOPPING_SECONDS = 12  # kept back from the time allowed, for ending the children
HANG_SECONDS = 240

Recordings = Mapping[str, Callable[[Experiments], Results]]


class OutOfTime(BaseException):
    """Not an Exception, so that nothing takes it for an experiment's failure."""


def file_name(name: str, device: str) -> str:
    return f"{name}{'-cuda' * (device == 'cuda')}.json"


def record(recordings: Recordings, folder: Path, device: str, minutes: float | None) -> list[str]:
    """Returns the names that are still to do. Those already complete in the folder are left as they are."""
    left = list(recordings)
    with contextlib.suppress(OutOfTime), _time_limit(minutes):
        lab = Experiments("full", device)
        with file_errors(f"cannot write to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        for name, make in recordings.items():
            journal = _Journal(folder / file_name(name, lab.device), name, lab)
            if not journal.complete:
                say(f"recording {name}")
                journal.save(make(_Journalled(journal, lab.device)), complete=True)
            say(f"{name} is complete, in {journal.path}")
            left.remove(name)
    if left:
        say(f"out of time; the same command goes on with: {', '.join(left)}")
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


class _Journal:
    """An unfinished recording lists its steps, so that running it again can skip them."""

    def __init__(self, path: Path, name: str, lab: Experiments) -> None:
        self.path, self.lab, self.command = path, lab, f"fxlab record {name} --device {lab.device}"
        stored = load(path) if path.exists() else lab.gather([])
        self.complete = path.exists() and "steps" not in stored.header
        if path.exists() and not stored.command.startswith(("fxlab record", "python -m fxlab")):
            raise FxlabError(f"{path} is not a recording; move it, or name another folder")
        if not self.complete and any(
            stored.environment.get(k) != lab.environment[k] for k in ("torch_build", "gpus")
        ):
            raise FxlabError(f"{path} was begun on another torch or GPU; delete it, or name another folder")
        rest = iter(stored)
        self._earlier = [
            (key, [*itertools.islice(rest, count)]) for key, count in stored.header.get("steps", [])
        ]
        self._done: list[tuple[str, list[Result]]] = []

    def step(self, key: str, run: Callable[[], Iterable[Result]]) -> list[Result]:
        found = next((step for step in self._earlier if step[0] == key), None)
        if found:
            self._earlier.remove(found)
        self._done.append(found or (key, [*map(_slim, run())]))
        if not found:
            for result in self._done[-1][1]:
                subject = [result.get(key) for key in ("hazard", "script", "study", "arm")]
                say(f"  {next(filter(None, subject), '')} ({result.get('remedy', 'none')}): {result.outcome}")
            self.save(
                [result for _, results in self._done + self._earlier for result in results], complete=False
            )
        return self._done[-1][1]

    def save(self, results: Iterable[Result], complete: bool) -> None:
        header: dict[str, Any] = {"kind": "study", **getattr(results, "header", {}), "command": self.command}
        if not complete:
            header.update(
                interrupted=True, steps=[(key, len(found)) for key, found in self._done + self._earlier]
            )
        Results(results, environment=self.lab.environment, header=header).save(self.path)


def _slim(result: Result) -> Result:
    """A CPU's tracebacks are a run away, and too large to ship by the thousand. A GPU's are kept."""
    unwanted = ["printed"] if result.get("device") == "cuda" else ["printed", "tracebacks"]
    if "workload" not in result:
        unwanted += ["timeline"]
    return Result({key: value for key, value in result.items() if key not in unwanted})


class _Journalled(Experiments):
    def __init__(self, journal: _Journal, device: str, torch: str | None = None) -> None:
        super().__init__("full", device, torch)
        self._journal = journal

    def on(self, torch: str) -> Experiments:
        return _Journalled(self._journal, "cpu", torch)

    def _step(self, run: Callable[..., Any], *args: Any, **options: Any) -> list[Result]:
        named = [arg.name if isinstance(arg, Path) else arg for arg in args]
        given = sorted(pair for pair in options.items() if pair[0] != "cache_folder")
        key = f"{self.torch} {run.__name__} {named} {given}"
        return self._journal.step(
            key, lambda: found if isinstance(found := run(*args, **options), list) else [found]
        )

    def run(self, *args: Any, **options: Any) -> Result:
        return self._step(super().run, *args, **options)[0]

    def script(self, *args: Any, **options: Any) -> Result:
        return self._step(super().script, *args, **options)[0]

    def study(self, *args: Any, **options: Any) -> Result:
        return self._step(super().study, *args, **options)[0]

    def matrix(self, hazards: Any = None, remedies: Any = None, **options: Any) -> Results:
        pairs = itertools.product(as_list("hazard", hazards, HAZARDS), as_list("remedy", remedies, REMEDIES))
        return self.gather((self.run(*pair, **options) for pair in pairs), "matrix")

    def bench(
        self, arms: Iterable[Any], repeat: int = 1, timeout: float = HANG_SECONDS, **settings: Any
    ) -> Results:
        """The arms of one repeat take turns, so they are one step."""
        arms, bench, first = list(arms), super().bench, settings.pop("seed", 0)
        steps = (self._step(bench, arms, timeout=timeout, seed=first + n, **settings) for n in range(repeat))
        return self.gather(itertools.chain.from_iterable(steps), "bench")
