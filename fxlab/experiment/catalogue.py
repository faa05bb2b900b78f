"""The slow experiments, by name. The `full` profile runs them, and `quick` shows their recordings."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from .. import guard, ledger, source
from ..errors import require_choice
from ..paths import shipped
from ..remedies import REMEDIES, STRATEGIES
from ..results import Result, Results
from .scripts import cases
from .studies import ACTIVITIES
from .throughput import require_compiler
from .workbench import Workbench

Experiment = TypeVar("Experiment", bound=Callable[..., Results])
RELEASES = ("2.11.0", "2.12.1", "2.13.0", "2.14.1", "2.15.0", "2.16.0")
SCHEDULES_PER_RELEASE = 2500  # with races, and as many again without
# What a GPU can add, most valuable first. On a CPU the same list is a rehearsal.
FOR_GPUS = (
    "forced-drafters",
    "ktok-s",
    "attention-check",
    "guarded-matrix",
    "guarded-training",
    "eager-and-hunt",
    "cuda-graphs",
    "ktok-s-static",
    "same-numbers",
)
# No step of a random schedule uses what these patches change: GPUs, Triton, export.load or fullgraph=True.
OUT_OF_SCHEDULES_REACH = (
    "limit_per_gpu",
    "fullgraph_count",
    "export_load",
    "graph_inputs",
    "triton_autotuner",
    "inductor_kernels",
    "cuda_graphs",
    "cuda_graph_steps",
    "device_guard",
)
SMALL_FIX = shipped("data") / "examples" / "small_fix.py"
SIX_LENGTHS = (1152, 1280, 1408, 1536, 1792, 2048)
TWO_LENGTHS = {"arm": "warm-up, two lengths", "remedy": "warm-up", "warm_lengths": 2}
SERIAL = {"arm": "serial", "remedy": "none", "serial": True}
RELEASING = {"remedy": "guard", "release_gil": True}
RACING = {"remedy": "force-compile", "racing_lengths": 3}
# Emulated by a graph for each thread. The guard sees one device, so the limit stays plain torch's.
ON_THREE_GPUS = {"remedy": "guard", "per_thread_graphs": True, "racing_lengths": 0}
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
    "proxy-unforced": lambda lab: lab.bench(["module-proxy"], 10, workload="attention", slices=0),
    "train-unforced": lambda lab: lab.bench(
        ["none", "warm-up", "first-call-lock", TWO_LENGTHS], 10, slices=0
    ),
    "overhead": lambda lab: lab.gather([Result(lab.study("overhead", sets=6, rounds=60), remedy="guard")]),
    "versions": lambda lab: _on_each_release(lab, lambda there: there.matrix(remedies=["none", "guard"])),
    "bugs": lambda lab: bugs(lab.on(RELEASES[-1])),
    "whole-grid": lambda lab: lab.on(RELEASES[0]).matrix(remedies=[*REMEDIES, SMALL_FIX]),
    "census": lambda lab: _on_each_release(
        lab, lambda there: [there.study("census", activity=a) for a in ACTIVITIES]
    ),
    "attention-check": lambda lab: lab.gather([lab.check_attention()]),
    "forced-drafters": lambda lab: lab.bench(
        _both_ways(["none", "guard"]), workload="attention", forced=True, slices=0
    ),
    "guarded-matrix": lambda lab: lab.matrix(remedies=["none", "guard"]),
    "guarded-training": lambda lab: lab.bench(_both_ways(["guard", SERIAL]), steps=12, slices=2),
    "cuda-graphs": lambda lab: lab.matrix("cudagraph-tls", ["none", "guard"], timeout=180),
}


def find(name: str) -> Callable[[Workbench], Results]:
    """Return the slow experiment called `name`."""
    require_choice("recording", name, SLOW)
    return SLOW[name]


def _both_ways(arms: Iterable[Any]) -> list[dict[str, Any]]:
    """Each arm with torch's default `dynamic`, and then each again with dynamic=False."""
    named = [{"arm": arm, "remedy": arm} if isinstance(arm, str) else arm for arm in arms]
    static = [{**arm, "arm": f"{arm['arm']}, dynamic=False", "dynamic": "false"} for arm in named]
    return named + static


def slow(function: Experiment) -> Experiment:
    SLOW[function.__name__.replace("_", "-")] = function
    return function


def headline(lab: Workbench, only: Collection[str] = (), **settings: Any) -> Results:
    """Every remedy through a forced recompile, if it leaves a compile that another thread could meet."""
    arms: list[Any] = [
        {"arm": "small_fix", "remedy": SMALL_FIX},
        {"arm": "guard, release_gil", **RELEASING},
        *({"arm": remedy, "remedy": remedy, "forced": remedy != "eager"} for remedy in REMEDIES),
        {"arm": "processes", "remedy": "processes", "forced": False},
        {**TWO_LENGTHS, "forced": False},
    ]
    chosen = [arm for arm in arms if not only or arm["arm"] in only]
    return lab.bench(chosen, workload="attention", forced=True, **settings)


@slow
def headline_auto(lab: Workbench) -> Results:
    """One launch of every remedy. Five more compare the patches that stop the crash with plain torch."""
    again = ["disable-check", "patch-trace", "small_fix", "guard", "warm-up, two lengths"]
    return lab.gather([*headline(lab, slices=8), *headline(lab, again, repeat=5, seed=1, slices=4)], "bench")


@slow
def causes(lab: Workbench, only: Collection[str] = tuple(CAUSES), slices: int = 6) -> Results:
    """What could cost 4x, in one benchmark. With the C++ wrapper a CPU's kernels overlap, as GPUs' would."""
    arms = [{"arm": name, **CAUSES[name]} for name in only]
    return lab.bench(
        arms, workload="attention", slices=slices, lengths=SIX_LENGTHS, one_gpu=True, cpp_wrapper=True
    )


@slow
def graph_counts(lab: Workbench) -> Results:
    """Twelve lengths, on plain torch. The limit is raised to show the need, unless dynamic=False."""
    jobs = itertools.product(("auto", "true", "false"), (1, 3, 8), (1, 2, 3))
    common: dict[str, Any] = {"lengths": 12, "recompile_limit": 26, "in_step": False}
    return lab.gather(
        lab.study("fake_gpus", dynamic=dynamic, gpus=[*range(gpus)], variants=variants, **common)
        for dynamic, gpus, variants in jobs
        if dynamic != "false" or variants == 1
    )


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
    return lab.bench([{"remedy": "guard", "cache": "cold"}, SERIAL], 3, steps=12, slices=2)


@slow
def flex_unforced(lab: Workbench) -> Results:
    """Plain torch gets the most runs. With the C++ wrapper a CPU's kernels overlap, as GPUs' would."""
    overlapping = {"arm": "none, C++ wrapper", "remedy": "none", "cpp_wrapper": True}
    control = {**SERIAL, "arm": "one-thread control"}
    others: list[Any] = [
        *_both_ways(["none", TWO_LENGTHS])[1:],
        control,
        "warm-up",
        "first-call-lock",
        "guard",
    ]
    plain = lab.bench(["none", overlapping], 16, workload="attention", slices=0)
    return lab.gather([*plain, *lab.bench(others, 4, workload="attention", slices=0)], "bench")


@slow
def cache_states_auto(lab: Workbench) -> Results:
    arms = [{"arm": f"{state} cache", "remedy": "none", "cache": state} for state in ("cold", "warm")]
    return lab.bench(arms, 10, workload="attention", slices=0)


def _on_each_release(lab: Workbench, run: Callable[[Workbench], list[Result]]) -> Results:
    return lab.gather(result for version in RELEASES for result in run(lab.on(version)))


@slow
def schedules(lab: Workbench) -> Results:
    """Other seeds on each release. The two run side by side, since nothing here is timed."""

    def on(torch: str, first: int) -> list[Result]:
        there, seeds = lab.on(torch), range(first, first + SCHEDULES_PER_RELEASE, 500)
        plain = there.study("schedules", remedy="none", first_seed=first, schedules=150)
        options: dict[str, Any] = {"schedules": 500, "timeout": 3600}
        racing = [there.study("schedules", first_seed=seed, remedy="guard", **options) for seed in seeds]
        race_free = [there.study("schedules:without_races", first_seed=seed, **options) for seed in seeds]
        return [plain, *racing, *race_free]

    with ThreadPoolExecutor() as pool:
        return lab.gather(itertools.chain(*pool.map(on, (RELEASES[0], RELEASES[-1]), (0, 100_000))))


@slow
def schedules_by_patch(lab: Workbench) -> Results:
    options: dict[str, Any] = {"remedy": "guard", "schedules": 100, "stop_after": 1, "shrink": 0}
    patches = [patch for patch in guard.status() if patch not in OUT_OF_SCHEDULES_REACH]
    return lab.gather(lab.study("schedules", skip=[patch], **options) for patch in patches)


def bugs(lab: Workbench) -> Results:
    """Run the script of each bug in the ledger, plain and guarded, and find its place in this torch."""
    runs = []
    for bug in ledger.entries(["bug"]):
        file = lab.torch_folder.parent / bug["file"]
        lines = source.whole(file).lines_with(bug["text"]) if file.exists() else []
        for remedy in ("none", "guard"):
            runs.append(Result(lab.script(cases()[bug["script"]], remedy, timeout=180), lines=lines[:1]))
    return lab.gather(runs)


@slow
def flag_by_version(lab: Workbench) -> Results:
    def describe(there: Workbench) -> list[Result]:
        uses = sorted(source.flag_uses(there.torch_folder), key=lambda use: use["line"])
        lines = [use["code"] for use in uses if use["file"] == source.FLAG_HOME]
        return [Result(torch=there.torch, lines=lines)]

    return _on_each_release(lab, describe)


@slow
def ktok_s(lab: Workbench, dynamic: str = "auto") -> Results:
    """In small groups, so that each fits a GPU's memory. The guard is in every one, for the ratios."""
    groups: Any = [
        ["force-compile", "lock-every-call", "processes"],
        STRATEGIES[:3],
        [*STRATEGIES[3:], SMALL_FIX],
    ]
    runs = (
        lab.bench(["guard", *group], workload="attention", slices=6, seed=seed, dynamic=dynamic)
        for seed, group in enumerate(groups)
    )
    return lab.gather(itertools.chain.from_iterable(runs), "bench")


@slow
def ktok_s_static(lab: Workbench) -> Results:
    """A recording of its own, because one that is cut off is lost whole."""
    return ktok_s(lab, dynamic="false")


@slow
def eager_and_hunt(lab: Workbench) -> Results:
    by_default = causes(lab, ["guard", "force-compile", "eager"], slices=4)
    arms = [
        {"arm": "force-compile, limit 8", **RACING},
        {"arm": "force-compile, limit 32", **RACING, "recompile_limit": 32},
        {"arm": "guard, limit 8", **RACING, "remedy": "guard"},
    ]
    # The threads share one GPU. On several, each GPU's graphs would use up the limit with no race at all.
    hunted = lab.bench(
        arms, workload="attention", slices=4, lengths=SIX_LENGTHS, one_gpu=True, dynamic="false"
    )
    return lab.gather([*by_default, *hunted], "bench")


@slow
def same_numbers(lab: Workbench) -> Results:
    placings = ("train, and draw on the CPU", "have a GPU each", "share a device")
    return lab.gather(lab.study("same_numbers", device=lab.device, threads=threads) for threads in placings)


@slow
def matching_processes(lab: Workbench) -> Results:
    """Training, in six launches: with fewer, their range would not be a 95% interval."""
    arms: list[Any] = [
        "processes",
        {"arm": "threads", "remedy": "guard"},
        {"arm": "threads, release_gil", **RELEASING},
        {"arm": "dropout", "dropout": 0.1, **RELEASING},
        {"arm": "dropout, own_rng", "dropout": 0.1, "own_rng": True, **RELEASING},
    ]
    return lab.bench(arms, 6, slices=4)


@slow
def background(lab: Workbench) -> Results:
    require_compiler()
    return lab.gather([lab.study("background", remedy="guard", rounds=8)])
