"""The slow experiments, by name. The `full` profile runs them, and `quick` shows their recordings."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from .. import source
from ..errors import require_choice
from ..remedies import STRATEGIES
from ..results import Result, Results
from .hazards import NEEDED_FOR
from .scripts import cases
from .throughput import REMEDIES
from .workbench import Workbench

Experiment = TypeVar("Experiment", bound=Callable[..., Results])
RELEASES = ("2.11.0", "2.12.1", "2.13.0", "2.14.1", "2.15.0", "2.16.0")
STUDIED = ("2.11.0", "2.13.0", "2.16.0")
ACTIVITIES = ("compile", "backward", "trace", "export")
# What a GPU can add, most valuable first. On a CPU the same list is a rehearsal.
FOR_GPUS = (
    "attention-check",
    "forced-drafters",
    "guarded-matrix",
    "guarded-training",
    "ktok-s",
    "eager-and-hunt",
    "cuda-graphs",
    "same-numbers",
)
HUNT: dict[str, dict[str, Any]] = {
    "guard, limit 8": {"remedy": "guard", "racing_lengths": 3},
    "force-compile, limit 8": {"remedy": "force-compile", "racing_lengths": 3},
    "force-compile, limit 32": {"remedy": "force-compile", "racing_lengths": 3, "recompile_limit": 32},
    "force-compile, racing throughout, limit 8": {"remedy": "force-compile"},
    "graph per thread, limit 8": {"remedy": "guard", "per_thread_graphs": True},
    "graph per thread, limit 32": {"remedy": "guard", "per_thread_graphs": True, "recompile_limit": 32},
}
HUNT_LENGTHS = (1152, 1280, 1408, 1536, 1792, 2048)
AUTO: dict[str, Any] = {"dynamic": "auto"}  # torch's default
TWO_LENGTHS = {"arm": "warm-up, two lengths", "remedy": "warm-up", "warm_lengths": 2}
RACING = {"remedy": "force-compile", "racing_lengths": 3}
ON_THREE_GPUS = {"remedy": "guard", "per_thread_graphs": True, "racing_lengths": 0}  # emulated
CAUSES: dict[str, dict[str, Any]] = {
    "guard": {"remedy": "guard"},
    "force-compile": RACING,
    "3 GPUs": ON_THREE_GPUS,
    "3 GPUs, 5 variants": {**ON_THREE_GPUS, "variants": 5},
    "lock-every-call": {"remedy": "lock-every-call"},
    "eager": {"remedy": "eager"},
    "guard, dynamic=False": {"remedy": "guard", "dynamic": "false"},
    "force-compile, dynamic=False": {**RACING, "dynamic": "false"},
    "3 GPUs, dynamic=False": {**ON_THREE_GPUS, "dynamic": "false"},
}

SLOW: dict[str, Callable[[Workbench], Results]] = {
    "proxy-unforced": lambda lab: lab.bench(["module-proxy"], 5, workload="attention", slices=0, **AUTO),
    "headline-auto": lambda lab: headline(lab, **AUTO),
    "cache-states-auto": lambda lab: cache_states(lab, **AUTO),
    "attention-speed": lambda lab: lab.gather([lab.check_attention(rounds=30, device="cpu")]),
    "overhead": lambda lab: lab.gather([Result(lab.study("overhead", sets=10, rounds=40), remedy="guard")]),
    "versions": lambda lab: _across(RELEASES, lab, lambda there: there.matrix(remedies=["none", "guard"])),
    "whole-grid": lambda lab: _across(STUDIED, lab, lambda there: there.matrix()),
    "sweep": lambda lab: lab.gather(lab.sweep(remedy) for remedy in ("none", "guard")),
    "census": lambda lab: _across(
        RELEASES, lab, lambda there: [there.study("census", activity=a) for a in ACTIVITIES]
    ),
    "attention-check": lambda lab: lab.gather([lab.check_attention()]),
    "forced-drafters": lambda lab: lab.bench(
        _both_ways(["none", "guard"]), workload="attention", forced=True, slices=0
    ),
    "guarded-matrix": lambda lab: lab.matrix(remedies=["none", "guard"]),
    "guarded-training": lambda lab: lab.bench(
        _both_ways(["guard", {"arm": "serial", "remedy": "none", "serial": True}]), steps=12, slices=2
    ),
    "cuda-graphs": lambda lab: lab.gather(
        (lab.run("cudagraph-tls", remedy, timeout=180) for remedy in ("none", "guard")), "matrix"
    ),
}


def find(name: str) -> Callable[[Workbench], Results]:
    """Return the slow experiment called `name`."""
    require_choice("recording", name, SLOW)
    return SLOW[name]


def _both_ways(arms: Iterable[Any]) -> list[dict[str, Any]]:
    """Each arm with torch's default `dynamic`, and then each again with dynamic=False."""
    named = [{"arm": arm, "remedy": arm} if isinstance(arm, str) else arm for arm in arms]
    static = [{**arm, "arm": f"{arm['arm']}, dynamic=False", "dynamic": "false"} for arm in named]
    return [{**arm, **AUTO} for arm in named] + static


def slow(function: Experiment) -> Experiment:
    SLOW[function.__name__.replace("_", "-")] = function
    return function


@slow
def headline(lab: Workbench, slices: int = 8, only: Collection[str] = (), dynamic: str = "false") -> Results:
    """Every remedy through a forced recompile. Two have no compile that another thread could meet."""
    arms: list[dict[str, Any]] = [{"remedy": r, "forced": r not in ("eager", "processes")} for r in REMEDIES]
    like_gpus = {"remedy": "guard", "forced": True, "per_thread_graphs": True, "recompile_limit": 8}
    arms.append({"arm": "a graph per thread", "racing_lengths": 0, **like_gpus})  # a race can overshoot
    if dynamic == "auto":  # this warm-up leaves no compile to pause
        arms.append(TWO_LENGTHS)
    arms = [arm for arm in arms if not only or arm.get("arm", arm["remedy"]) in only]
    found = lab.bench(arms, workload="attention", slices=slices, dynamic=dynamic)
    order = [arm.get("arm", arm["remedy"]) for arm in arms]
    return lab.gather(sorted(found, key=lambda result: order.index(result.arm)), "bench")


def hunt_with(lab: Workbench, names: list[str], slices: int) -> Results:
    """The threads share one GPU. On several, each GPU's graphs would use up the limit with no race at all."""
    arms = [{"arm": name, **HUNT[name]} for name in names]
    settings: dict[str, Any] = {"lengths": HUNT_LENGTHS, "recompile_limit": 8, "one_gpu": True}
    return lab.bench(arms, workload="attention", slices=slices, **settings)


@slow
def causes(lab: Workbench, only: Collection[str] = tuple(CAUSES), slices: int = 6) -> Results:
    """What could cost 4x, in one benchmark: six lengths, and torch's defaults unless a name says not."""
    arms = [{"arm": name, **AUTO, **CAUSES[name]} for name in only]
    settings: dict[str, Any] = {"lengths": HUNT_LENGTHS, "recompile_limit": 8, "one_gpu": True}
    return lab.bench(arms, workload="attention", slices=slices, **settings)


@slow
def graph_counts(lab: Workbench) -> Results:
    """Twelve lengths. The limit is raised so that the need shows, but less than dynamic=False needs."""
    jobs = itertools.product(("auto", "true", "false"), (1, 3, 8), (1, 2, 3))
    common: dict[str, Any] = {"lengths": 12, "recompile_limit": 26, "in_step": False}
    return lab.gather(
        lab.study("fake_gpus", dynamic=dynamic, gpus=[*range(gpus)], variants=variants, **common)
        for dynamic, gpus, variants in jobs
        if dynamic != "false" or variants == 1
    )


@slow
def train_unforced(lab: Workbench) -> Results:
    return lab.bench(["none", "warm-up", "first-call-lock", TWO_LENGTHS], 5, slices=0, **AUTO)


@slow
def fork_speed(lab: Workbench) -> Results:
    turns = (False, True) * 10
    return lab.gather(Result(lab.run("compile-vs-call", fresh=fresh), fresh=fresh) for fresh in turns)


@slow
def on_demand(lab: Workbench) -> Results:
    """The incident's race 100 times, 100 more with every core kept busy, and 100 on one thread."""

    def hundred(arm: str, **options: Any) -> list[Result]:
        return [Result(lab.run("compile-vs-call", **options), arm=arm) for _ in range(100)]

    results = hundred("forced") + hundred("one-thread control", one_thread=True)
    spin = [sys.executable, "-c", "import time\nend = time.time() + 600\nwhile time.time() < end: pass"]
    busy = [subprocess.Popen(spin) for _ in range(os.cpu_count() or 2)]
    try:
        results += hundred("forced, every core busy")
    finally:
        for process in busy:
            process.kill()
            process.wait(10)
    return lab.gather(results)


@slow
def cold_training(lab: Workbench) -> Results:
    arms: list[Any] = [
        {"arm": "guard", "remedy": "guard", "cache": "cold"},
        {"arm": "serial", "remedy": "none", "serial": True},
    ]
    return lab.bench(arms, 3, steps=12, slices=2, recompile_limit=8, **AUTO)


@slow
def flex_unforced(lab: Workbench) -> Results:
    control = {"arm": "one-thread control", "remedy": "none", "serial": True}
    arms: list[Any] = [*_both_ways(["none", TWO_LENGTHS]), control, "warm-up", "first-call-lock", "guard"]
    return lab.bench(arms, 4, workload="attention", slices=0, **AUTO)


@slow
def cache_states(lab: Workbench, dynamic: str = "false") -> Results:
    arms = [{"arm": f"{state} cache", "remedy": "none", "cache": state} for state in ("cold", "warm")]
    return lab.bench(arms, 5, workload="attention", slices=0, dynamic=dynamic)


def _across(versions: tuple[str, ...], lab: Workbench, run: Callable[[Workbench], list[Result]]) -> Results:
    return lab.gather(result for version in versions for result in run(lab.on(version)))


@slow
def flag_by_version(lab: Workbench) -> Results:
    def describe(there: Workbench) -> list[Result]:
        uses = source.flag_uses(there.torch_folder)
        names = [name for name in source.FLAG_NAMES if any(use["code"].startswith(name) for use in uses)]
        in_its_file = [use for use in uses if use["file"] == source.FLAG_HOME]
        census = there.study("census", activity="compile", every=100)
        return [
            Result(
                torch=there.torch,
                stored_in=", ".join(names),
                writers=sorted({use["function"] for use in uses if use["role"] == "writes"} - {"(module)"}),
                lines=[use["code"] for use in sorted(in_its_file, key=lambda use: use["line"])],
                shared=[change["name"] for change in census.changed if change["restored"]],
            )
        ]

    return _across(RELEASES, lab, describe)


def without_each_patch(lab: Workbench) -> list[Result]:
    pairs = [(patch, hazard) for patch, hazards in NEEDED_FOR.items() for hazard in hazards]
    return [lab.run(hazard, "guard", remedy_options={"without": patch}) for patch, hazard in pairs]


@slow
def ablation(lab: Workbench) -> Results:
    found = _across(STUDIED, lab, without_each_patch)
    return lab.gather(result for result in found if result.outcome != "unavailable")


@slow
def soak(lab: Workbench) -> Results:
    def both(there: Workbench) -> list[Result]:
        return [there.study("soak", remedy=remedy, threads=8, operations=240) for remedy in ("none", "guard")]

    return _across(STUDIED, lab, both)


@slow
def bystander(lab: Workbench) -> Results:
    def visits(there: Workbench) -> list[Result]:
        return [there.study("bystander", activity=a, remedy="guard", every=10) for a in ACTIVITIES]

    return _across((RELEASES[0], RELEASES[-1]), lab, visits)


@slow
def field_cases(lab: Workbench) -> Results:
    def both(there: Workbench) -> list[Result]:
        return [there.script(path, remedy) for path in cases().values() for remedy in ("none", "guard")]

    return _across((RELEASES[0], RELEASES[-1]), lab, both)


@slow
def ktok_s(lab: Workbench) -> Results:
    """In small groups, so that each fits a short run. The guard is in every one, for the ratios."""
    groups = [["force-compile", "lock-every-call", "processes"], STRATEGIES[:3], STRATEGIES[3:]]
    runs = (
        lab.bench(_both_ways(["guard", *group])[half], workload="attention", slices=6, seed=seed)
        for half in (slice(4), slice(4, None))
        for seed, group in enumerate(groups)
    )
    return lab.gather(itertools.chain.from_iterable(runs), "bench")


@slow
def eager_and_hunt(lab: Workbench) -> Results:
    by_default = causes(lab, ["guard", "force-compile", "eager"], slices=4)
    hunted = hunt_with(lab, ["force-compile, limit 8", "force-compile, limit 32", "guard, limit 8"], slices=4)
    return lab.gather([*by_default, *hunted], "bench")


@slow
def same_numbers(lab: Workbench) -> Results:
    placings = ("train, and draw on the CPU", "have a GPU each", "share a device")
    return lab.gather(lab.study("same_numbers", device=lab.device, threads=threads) for threads in placings)


@slow
def matching_processes(lab: Workbench) -> Results:
    """One interleaved run with Inductor's default wrapper and torch's default `dynamic`."""
    releasing, attention = {"release_gil": True}, {"workload": "attention"}
    threads: dict[str, dict[str, Any]] = {
        "threads": {},
        "threads, release_gil": releasing,
        "threads, release_gil, 20 µs": {**releasing, "switch_interval": 20e-6},
        "dropout": {"dropout": 0.1, **releasing},
        "dropout, own_rng": {"dropout": 0.1, "own_rng": True, **releasing},
        "attention, 1 thread": {"workers": 1, **attention},
        "attention, 3 threads": attention,
        "attention, 3 threads, release_gil": {**attention, **releasing},
    }
    arms = [{"arm": name, "remedy": "guard", **settings} for name, settings in threads.items()]
    lab.bench([arms[n] for n in (0, 1, 5, 7)], cpp_wrapper=False, slices=0, **AUTO)  # builds every arm's C++
    return lab.bench(["processes", *arms], 2, cpp_wrapper=False, slices=10, **AUTO)


@slow
def background(lab: Workbench) -> Results:
    return lab.gather([lab.study("background", remedy="guard", cache_folder=lab.kernel_cache(), rounds=10)])
