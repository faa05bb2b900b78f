"""fxlab.bench: the drafter workloads, each run in a process of its own."""

from __future__ import annotations

import dataclasses
import functools
import os
import shutil
import tempfile
from collections.abc import Iterable
from typing import Any

from .. import remedies as registry
from ..dflash.devices import resolve
from ..dflash.settings import PROFILES, SIZES, WORKLOADS, Settings
from ..errors import FxlabError, require_choice, require_count
from ..paths import cache
from ..results import Result, Results
from .batch import as_list, run_all
from .runner import Runner, runner_for

REMEDIES = (*registry.REMEDIES, "processes")
DEFAULT_REMEDIES = ("none", "force-compile", "lock-every-call", "eager", "guard", "processes")
EFFORT = {"quick": (1, 2.0), "full": (5, 6.0)}  # repeats, and seconds of steady state
COUNTS = ("ktok_s", "compiles", "eager_calls", "survivors")


def bench(
    remedies: str | Iterable[str] | None = None,
    *,
    workload: str = "train",
    device: str = "auto",
    profile: str = "quick",
    torch: str | None = None,
    python: str | os.PathLike[str] | None = None,
    repeat: int | None = None,
    timeout: float = 900,
    progress: bool = False,
    **settings: Any,
) -> Results:
    """Measure Ktok/s under each remedy. Repeats are interleaved, so drift hits every remedy alike."""
    arms = [{"remedy": remedy} for remedy in as_list("remedy", remedies, DEFAULT_REMEDIES)]
    common = {"workload": workload, "device": device, **settings}
    return compare(arms, common, profile, torch=torch, python=python, repeat=repeat, timeout=timeout, progress=progress)


def compare(
    arms: list[dict[str, Any]],
    common: dict[str, Any],
    profile: str,
    *,
    torch: str | None = None,
    python: str | os.PathLike[str] | None = None,
    repeat: int | None = None,
    timeout: float = 900,
    progress: bool = False,
) -> Results:
    """Each arm has a `remedy`, perhaps an `arm` label, and settings that override the common ones."""
    require_choice("profile", profile, PROFILES)
    default_repeat, seconds = EFFORT[profile]
    repeat = default_repeat if repeat is None else repeat
    require_count("repeat", repeat)
    for arm in arms:
        require_choice("remedy", arm["remedy"], REMEDIES)
    require_compiler()
    runner = runner_for(torch, python)
    jobs = []
    for arm in arms:
        given = {"seconds": seconds, **common, **arm}
        remedy = given.pop("remedy")
        label = given.pop("arm", remedy)
        jobs.append(functools.partial(_measure, runner, remedy, label, make_settings(runner, given), timeout))
    # Alternate rounds run backwards, so that no arm always follows the same one.
    rounds = [job for index in range(repeat) for job in jobs[:: -1 if index % 2 else 1]]
    return run_all(rounds, runner.environment, "bench", "fxlab.bench()", progress)


def require_compiler() -> None:
    compiler = os.environ.get("CXX") or ("g++" if shutil.which("g++") else "clang++")
    if shutil.which(compiler) is None:
        raise FxlabError(f"Inductor needs a C++ compiler, and {os.environ.get('CXX') or 'g++'} is not on PATH")


def make_settings(runner: Runner, given: dict[str, Any]) -> Settings:
    for name in given:
        require_choice("setting", name, [field.name for field in dataclasses.fields(Settings)])
    device = resolve(given.get("device", "auto"), len(runner.environment["gpus"]))
    workload = given.get("workload", "train")
    require_choice("workload", workload, WORKLOADS)
    return Settings(**{**SIZES[device, workload], **given, "device": device})


def kernel_cache(runner: Runner, settings: Settings) -> str:
    # A kernel cached under one thread count corrupts memory under another.
    return str(cache() / "inductor" / f"{runner.environment['torch_build']}-threads{settings.intra_op_threads}")


def _measure(runner: Runner, remedy: str, label: str, settings: Settings, timeout: float) -> Result:
    if remedy == "processes" and (settings.forced or settings.serial):
        raise FxlabError("the remedy 'processes' has no threads to force or to run serially")
    fill = settings.lengths if settings.cache == "warm" else settings.lengths[:1] if remedy == "warm-cache" else ()
    settings = dataclasses.replace(settings, cache="cold" if fill and settings.cache == "kernels" else settings.cache)
    with tempfile.TemporaryDirectory(prefix="fxlab-cache-") as empty:
        folder = kernel_cache(runner, settings) if settings.cache == "kernels" else empty

        def call(**arguments: Any) -> Result:
            arguments.update(settings=settings, folder=folder)
            return runner.call("dflash.workload:perform", arguments, timeout=timeout)

        found = call(remedy="none", fill_cache=fill) if fill else None
        if found is None or found.outcome == "ok":
            found = call(remedy=remedy)
    described = {**dataclasses.asdict(settings), "tokens_per_batch": settings.tokens_per_batch}
    described.update(steady_seconds=described.pop("seconds"), lengths=list(settings.lengths))
    return Result({"remedy": remedy, "arm": label, **described, **dict.fromkeys(COUNTS), **found})
