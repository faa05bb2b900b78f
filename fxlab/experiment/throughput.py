"""fxlab.bench: the drafter workloads, each run in a process of its own."""

from __future__ import annotations

import dataclasses
import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .. import remedies as registry
from ..errors import FxlabError, require_choice, require_count
from ..processes import usage
from ..processes.jobs import ForkServer, Job
from ..processes.runner import Runner, runner_for
from ..results import Result, Results
from ..results.showing import say
from .batch import as_list, collect
from .dflash.devices import resolve
from .dflash.settings import DYNAMIC, PROFILES, SIZES, WORKLOADS, Settings, fitted
from .races import RemedyLike, remedy_name, sendable

REMEDIES = (*registry.REMEDIES, "processes")
DEFAULT_REMEDIES = ("none", "force-compile", "lock-every-call", "eager", "guard", "processes")
EFFORT = {"quick": (1, 3), "full": (3, 12)}  # repeats, and timed slices
ENTRY = "experiment.dflash.workload:perform"
COUNTS = ("ktok_s", "compiles", "eager_calls", "survivors", "peak_memory_mb")
MEMORY_EVERY_SECONDS = 0.5


def bench(
    remedies: RemedyLike | Iterable[RemedyLike | dict[str, Any]] | None = None,
    *,
    workload: str = "train",
    device: str = "auto",
    profile: str = "quick",
    torch: str | None = None,
    python: str | os.PathLike[str] | None = None,
    repeat: int | None = None,
    timeout: float = 900,
    progress: bool = False,
    release_gil: bool = False,
    dynamic: str | bool | None = "auto",
    **settings: Any,
) -> Results:
    """Measure Ktok/s under each remedy. The remedies take turns, so the machine's drift hits them all alike.

    Args:
        remedies: as for fxlab.run, or "processes". By default, six common ones. One of several may be a dict
            with a `remedy`, a label `arm`, and settings of its own.
        workload: "train" for the whole pipeline, or "attention" for flex attention's forward alone.
        device: "auto", "cpu" or "cuda".
        profile: "quick", or "full" for more repeats and more timed slices.
        torch, python: another release of torch, or another interpreter, to run on.
        repeat: how many times to run each remedy.
        timeout: seconds after which a run counts as hung.
        progress: report each run on standard error.
        release_gil: add a run of the guard with that option.
        dynamic: for torch.compile: "auto" (torch's default, None), "false" or "true".
        settings: fields of fxlab.experiment.dflash.settings.Settings, such as workers=2.

    Example:
        fxlab.bench(["guard", "processes"], release_gil=True).frame()
    """
    listed = as_list("remedy", remedies, DEFAULT_REMEDIES)
    arms: list[Any] = [arm if isinstance(arm, dict) else {"remedy": arm} for arm in listed]
    if release_gil:
        arms.append({"arm": "guard, release_gil", "remedy": "guard", "release_gil": True})
    require_choice("profile", profile, PROFILES)
    usual_repeat, slices = EFFORT[profile]
    repeat = usual_repeat if repeat is None else repeat
    require_count("repeat", repeat)
    require_compiler()
    runner = runner_for(torch, python)
    common = {"workload": workload, "device": device, "dynamic": dynamic, "slices": slices, **settings}
    planned = []
    for arm in arms:
        given = common | arm
        remedy = given.pop("remedy")
        sent = remedy if remedy == "processes" else sendable(remedy, runner)
        name = remedy_name(remedy, among=[each["remedy"] for each in arms])
        planned.append(_Arm(name, sent, given.pop("arm", name), make_settings(runner.environment, given)))
        if remedy != "guard" and (given.get("own_rng") or given.get("release_gil")):
            raise FxlabError(f"own_rng and release_gil are options of the guard, and not of {remedy!r}")
        if remedy == "processes" and (given.get("forced") or given.get("serial")):
            raise FxlabError("the remedy 'processes' has no threads to force or to run serially")
    results = (
        result for index in range(repeat) for result in _one_repeat(runner, planned, index, timeout, progress)
    )
    return collect(results, len(arms) * repeat, runner.environment, "bench", progress)


def require_compiler() -> None:
    compiler = os.environ.get("CXX") or ("g++" if shutil.which("g++") else "clang++")
    if shutil.which(compiler) is None:
        raise FxlabError(
            f"Inductor needs a C++ compiler, and {os.environ.get('CXX') or 'g++'} is not on PATH"
        )


def make_settings(environment: dict[str, Any], given: dict[str, Any]) -> Settings:
    """Return the settings that are `given`, with the device's own sizes for the rest."""
    for name in given:
        require_choice("setting", name, [field.name for field in dataclasses.fields(Settings)])
    gpus = len(environment["gpus"])
    device = resolve(given["device"], gpus)
    require_choice("workload", given["workload"], WORKLOADS)
    dynamic = given.get("dynamic")
    dynamic = next((name for name, value in DYNAMIC.items() if value is dynamic), dynamic)
    settings = Settings(**{**SIZES[device, given["workload"]], **given, "device": device, "dynamic": dynamic})
    if device == "cpu" or "anchors" in given:
        return settings
    fitting = fitted(settings, environment["gpu_gigabytes"], 1 if settings.one_gpu else gpus)
    if "lengths" in given:  # the caller's stay, so only the anchors can give way
        return dataclasses.replace(settings, anchors=min(fitting.anchors, min(settings.lengths) // 8))
    return fitting


class _Arm(NamedTuple):
    remedy: str
    sent: str | bytes
    label: str
    settings: Settings


@dataclasses.dataclass
class _Run:
    """An arm's process, and the most memory that it has been seen to use."""

    arm: _Arm
    job: Job
    peak_mb: float = 0
    next_look: float = 0

    def look(self) -> None:
        if pid := self.job.read("pid"):
            only_starts_torchrun = self.arm.remedy == "processes"
            self.peak_mb = max(self.peak_mb, usage.memory_mb(int(pid), only_starts_torchrun))
        self.next_look = time.monotonic() + MEMORY_EVERY_SECONDS

    def look_now_and_then(self) -> None:
        if time.monotonic() > self.next_look:
            self.look()


def _one_repeat(
    runner: Runner, arms: list[_Arm], index: int, timeout: float, progress: bool
) -> Iterator[Result]:
    """Each arm warms up with the machine to itself. Then they take turns, one slice of steady state each."""
    with tempfile.TemporaryDirectory(prefix="fxlab-cache-") as caches, runner.server() as server:
        waiting = []
        for arm in arms:
            if progress:
                say(f"warming up: {arm.label}", prefix="")
            arm = arm._replace(settings=dataclasses.replace(arm.settings, seed=arm.settings.seed + index))
            job = _start(server, arm, caches, timeout)
            run = _Run(arm, job)
            job.while_waiting = run.look_now_and_then
            job.wait("ready-0", announce_deaths=progress)
            job.while_waiting = lambda: None  # a look slows the job, so none is taken in a timed slice
            if job.ended():
                yield _result(runner, run)
            else:
                waiting.append(run)
        for turn in range(max(arm.settings.slices for arm in arms)):
            for run in random.Random(f"{index} {turn}").sample(waiting, len(waiting)):
                if not run.job.ended():
                    run.look()
                    (run.job.folder / f"go-{turn}").touch()
                    run.job.wait(f"ready-{turn + 1}", announce_deaths=progress)
        for run in waiting:
            yield _result(runner, run)


def _start(server: ForkServer, arm: _Arm, caches: str, timeout: float) -> Job:
    """Start the arm's job, after one that fills its cache if it needs that. If that one fails, return it."""
    settings = arm.settings
    # The warm-cache remedy knows only the first length, so it starts from an empty folder.
    is_private = settings.cache == "cold" or arm.remedy == "warm-cache"
    folder = tempfile.mkdtemp(dir=caches) if is_private else None
    fill = settings.lengths[: settings.warm_lengths] if arm.remedy == "warm-cache" else ()
    fill = settings.lengths if settings.cache == "warm" else fill
    if fill:
        settings = dataclasses.replace(settings, cache="warm")
        guarded = settings.release_gil or settings.own_rng
        arguments = {"settings": settings, "folder": folder, "remedy": "guard" if guarded else "none"}
        filling = Job(server, ENTRY, {**arguments, "fill_cache": fill}, timeout)
        filling.wait()
        if not filling.succeeded():
            return filling
    return Job(server, ENTRY, {"settings": settings, "folder": folder, "remedy": arm.sent}, timeout)


def _result(runner: Runner, run: _Run) -> Result:
    remedy, _, label, settings = run.arm
    found = runner.result(run.job.answer(), run.job.seconds)
    found["peak_memory_mb"] = round(run.peak_mb) or None
    if "OutOfMemoryError" in found.detail:  # no race, so it must not be drawn as one
        found.update(outcome="unavailable", detail=f"out of memory: {found.detail}")
    if settings.device == "cuda":
        found["shares_a_gpu"] = settings.one_gpu or len(runner.environment["gpus"]) < settings.workers
    named = {"remedy": remedy, "arm": label, "tokens_per_batch": settings.tokens_per_batch}
    return Result(
        {**named, **dict.fromkeys(COUNTS), **found, **vars(settings)}, lengths=list(settings.lengths)
    )
