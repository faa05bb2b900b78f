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

from .. import paths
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
EFFORT = {"quick": {"repeat": 1, "slices": 3}, "full": {"repeat": 3, "slices": 12}}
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
    common = {"workload": workload, "device": device, "dynamic": dynamic, **settings}
    if release_gil:
        arms.append({"arm": "guard, release_gil", "remedy": "guard", "release_gil": True})
    require_choice("profile", profile, PROFILES)
    repeat = EFFORT[profile]["repeat"] if repeat is None else repeat
    require_count("repeat", repeat)
    require_compiler()
    runner = runner_for(torch, python)
    planned = []
    for arm in arms:
        given = {"slices": EFFORT[profile]["slices"], **common, **arm}
        remedy = given.pop("remedy")
        sent = remedy if remedy == "processes" else sendable(remedy, runner)
        name = remedy_name(remedy, among=[each["remedy"] for each in arms])
        planned.append(_Arm(name, sent, given.pop("arm", name), make_settings(runner, given)))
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


def make_settings(runner: Runner, given: dict[str, Any]) -> Settings:
    for name in given:
        require_choice("setting", name, [field.name for field in dataclasses.fields(Settings)])
    device = resolve(given.get("device", "auto"), len(runner.environment["gpus"]))
    workload = given.get("workload", "train")
    require_choice("workload", workload, WORKLOADS)
    dynamic = given.get("dynamic")
    dynamic = next((name for name, value in DYNAMIC.items() if value is dynamic), dynamic)
    settings = Settings(**{**SIZES[device, workload], **given, "device": device, "dynamic": dynamic})
    if device == "cpu" or "anchors" in given:
        return settings
    fitting = fitted(
        settings,
        runner.environment["gpu_gigabytes"],
        1 if settings.one_gpu else len(runner.environment["gpus"]),
    )
    if "lengths" in given:  # the caller's stay, so only the anchors can give way
        return dataclasses.replace(settings, anchors=min(fitting.anchors, min(settings.lengths) // 8))
    return fitting


def kernel_cache(runner: Runner, settings: Settings) -> str:
    return paths.kernel_cache(runner.environment["torch_build"], settings.intra_op_threads)


class _Arm(NamedTuple):
    remedy: str
    sent: str | bytes
    label: str
    settings: Settings


class _Peak:
    def __init__(self, job: Job, arm: _Arm) -> None:
        self.job, self.megabytes, self._looked_at = job, 0.0, 0.0
        self._only_starts_torchrun = arm.remedy == "processes"

    def look(self) -> None:
        if pid := self.job.read("pid"):
            self.megabytes = max(self.megabytes, usage.memory_mb(int(pid), self._only_starts_torchrun))
        self._looked_at = time.monotonic()

    def look_now_and_then(self) -> None:
        if time.monotonic() > self._looked_at + MEMORY_EVERY_SECONDS:
            self.look()


def _one_repeat(
    runner: Runner, arms: list[_Arm], index: int, timeout: float, progress: bool
) -> Iterator[Result]:
    """Each arm warms up with the machine to itself. Then they take turns, one slice of steady state each."""
    with tempfile.TemporaryDirectory(prefix="fxlab-cache-") as caches, runner.server() as server:
        waiting = []
        for number, arm in enumerate(arms):
            if progress:
                say(f"warming up: {arm.label}", prefix="")
            arm = arm._replace(settings=dataclasses.replace(arm.settings, seed=arm.settings.seed + index))
            job = _start(runner, server, arm, os.path.join(caches, str(number)), timeout)
            memory = _Peak(job, arm)
            job.while_waiting = memory.look_now_and_then
            job.wait("ready-0", announce_deaths=progress)
            job.while_waiting = lambda: None  # a look slows the job, so none is taken in a timed slice
            if job.ended():
                yield _result(runner, arm, job, memory)
            else:
                waiting.append((arm, job, memory))
        for turn in range(max(arm.settings.slices for arm in arms)):
            for _, job, memory in random.Random(f"{index} {turn}").sample(waiting, len(waiting)):
                if not job.ended():
                    memory.look()
                    (job.folder / f"go-{turn}").touch()
                    job.wait(f"ready-{turn + 1}", announce_deaths=progress)
        for arm, job, memory in waiting:
            yield _result(runner, arm, job, memory)


def _start(runner: Runner, server: ForkServer, arm: _Arm, empty_folder: str, timeout: float) -> Job:
    settings = arm.settings
    # The warm-cache remedy knows only the first length, so it starts from an empty folder.
    shared = settings.cache != "cold" and arm.remedy != "warm-cache"
    folder = kernel_cache(runner, settings) if shared else empty_folder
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


def _result(runner: Runner, arm: _Arm, job: Job, memory: _Peak) -> Result:
    found = runner.result(job.answer(), job.seconds)
    found["peak_memory_mb"] = round(memory.megabytes) or None
    settings = {**dataclasses.asdict(arm.settings), "lengths": list(arm.settings.lengths)}
    named = {"remedy": arm.remedy, "arm": arm.label, "tokens_per_batch": arm.settings.tokens_per_batch}
    if "OutOfMemoryError" in found.detail:  # no race, so it must not be drawn as one
        found.update(outcome="unavailable", detail=f"out of memory: {found.detail}")
    if arm.settings.device == "cuda":
        found["shares_a_gpu"] = arm.settings.one_gpu or len(runner.environment["gpus"]) < arm.settings.workers
    return Result({**named, **dict.fromkeys(COUNTS), **found, **settings})
