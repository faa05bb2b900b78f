"""The experiments of the `full` profile. `quick` shows their recordings in data/results instead.

python -m fxlab.notebook.slow [NAME ...] records them again.
"""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from .. import guard, source
from ..errors import require_choice
from ..experiment.throughput import REMEDIES
from ..paths import shipped
from ..remedies import STRATEGIES, WORKAROUNDS
from ..results import Result, Results, load
from .experiments import Experiments

RELEASES = ("2.11.0", "2.12.1", "2.13.0", "2.14.1", "2.15.0", "2.16.0")
STUDIED = ("2.11.0", "2.13.0", "2.16.0")
CONTENDERS = [
    "none",
    "disable-check",
    "patch-trace",
    "module-proxy",
    "lock-every-call",
    "force-compile",
    "guard",
]
PRECOMPILED: dict[str, Any] = {"arm": "precompiled", "remedy": "none", "precompile": True}
HUNT: dict[str, dict[str, Any]] = {
    "guard, limit 8": {"remedy": "guard", "racing_lengths": 3},
    "force-compile, limit 8": {"remedy": "force-compile", "racing_lengths": 3},
    "force-compile, limit 32": {"remedy": "force-compile", "racing_lengths": 3, "recompile_limit": 32},
    "force-compile, racing throughout, limit 8": {"remedy": "force-compile"},
    "graph per thread, limit 8": {"remedy": "guard", "per_thread_graphs": True},
    "graph per thread, limit 32": {"remedy": "guard", "per_thread_graphs": True, "recompile_limit": 32},
}
HUNT_LENGTHS = (1152, 1280, 1408, 1536, 1792, 2048)

SLOW: dict[str, Callable[[Experiments], Results]] = {}


def slow(function: Callable[[Experiments], Results]) -> Callable[[Experiments], Results]:
    SLOW[function.__name__.replace("_", "-")] = function
    return function


@slow
def attention_remedies(lab: Experiments) -> Results:
    return lab.bench(
        ["none", *STRATEGIES, "force-compile", "eager", "guard"], 2, workload="attention", slices=12
    )


@slow
def train_remedies(lab: Experiments) -> Results:
    return lab.bench(REMEDIES, slices=4)


@slow
def targets_train(lab: Experiments) -> Results:
    return lab.bench(
        ["guard", PRECOMPILED, {**PRECOMPILED, "arm": "precompiled again"}, "processes"], 2, slices=20
    )


@slow
def targets_attention(lab: Experiments) -> Results:
    return lab.bench(
        ["guard", PRECOMPILED, "processes", "lock-every-call"], 2, workload="attention", slices=12
    )


def _every_setting(arms: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {
            **arm,
            "arm": f"{arm['arm']}, {name}, {threads} intra-op",
            "cpp_wrapper": cpp,
            "intra_op_threads": threads,
        }
        for arm in arms
        for (name, cpp), threads in itertools.product((("C++", True), ("Python", False)), (1, 2))
    ]


@slow
def best_train(lab: Experiments) -> Results:
    arms = [{"arm": "guard", "remedy": "guard"}, PRECOMPILED, {"arm": "processes", "remedy": "processes"}]
    return lab.bench(_every_setting(arms), slices=12)


@slow
def best_attention(lab: Experiments) -> Results:
    arms = [{"arm": name, "remedy": name} for name in ("guard", "lock-every-call")]
    return lab.bench(_every_setting(arms), workload="attention", slices=5)


@slow
def scaling(lab: Experiments) -> Results:
    pairs = itertools.product(("guard", "processes"), (1, 2, 3))
    return lab.bench(
        [{"arm": f"{name} x{count}", "remedy": name, "workers": count} for name, count in pairs], slices=5
    )


def hunt_with(lab: Experiments, names: list[str], slices: int) -> Results:
    arms = [{"arm": name, **HUNT[name]} for name in names]
    return lab.bench(arms, workload="attention", lengths=HUNT_LENGTHS, recompile_limit=8, slices=slices)


@slow
def hunt(lab: Experiments) -> Results:
    return hunt_with(lab, list(HUNT), slices=5)


@slow
def force_compile_alone(lab: Experiments) -> Results:
    return lab.bench(["guard", "force-compile"], workload="attention", slices=24)


@slow
def attention_speed(lab: Experiments) -> Results:
    return lab.gather([lab.check_attention(rounds=30, device="cpu")])


@slow
def overhead(lab: Experiments) -> Results:
    return lab.gather([lab.study("overhead", sets=10, rounds=40)])


@slow
def fork_speed(lab: Experiments) -> Results:
    turns = (False, True) * 10
    return lab.gather(Result(lab.run("compile-vs-call", fresh=fresh), fresh=fresh) for fresh in turns)


@slow
def on_demand(lab: Experiments) -> Results:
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
def cold_training(lab: Experiments) -> Results:
    arms: list[Any] = [
        {"arm": "guard", "remedy": "guard", "cache": "cold"},
        {"arm": "serial", "remedy": "none", "serial": True},
    ]
    # One graph for each length; on GPUs, that many for each device.
    return lab.bench(arms, 10, steps=12, slices=0, recompile_limit=8 if lab.device == "cpu" else 16)


@slow
def flex_forced(lab: Experiments) -> Results:
    return lab.bench(["none", *WORKAROUNDS, "guard"], workload="attention", forced=True, slices=0)


@slow
def flex_unforced(lab: Experiments) -> Results:
    control = {"arm": "one-thread control", "remedy": "none", "serial": True}
    return lab.bench(["none", control, *WORKAROUNDS, "guard"], 5, workload="attention", slices=0)


@slow
def cache_states(lab: Experiments) -> Results:
    arms = [{"arm": f"{state} cache", "remedy": "none", "cache": state} for state in ("cold", "warm")]
    return lab.bench(arms, 5, workload="attention", slices=0)


def _across(
    versions: tuple[str, ...], lab: Experiments, run: Callable[[Experiments], list[Result]]
) -> Results:
    return lab.gather(result for version in versions for result in run(Experiments("full", "cpu", version)))


@slow
def versions(lab: Experiments) -> Results:
    return _across(RELEASES, lab, lambda there: there.matrix(remedies=["none", "guard"]))


@slow
def flag_by_version(lab: Experiments) -> Results:
    def describe(there: Experiments) -> list[Result]:
        uses = source.flag_uses(there.torch_folder)
        names = [name for name in source.FLAG_NAMES if any(use["code"].startswith(name) for use in uses)]
        census = there.study("census", activity="compile")
        return [
            Result(
                torch=there.torch,
                stored_in=", ".join(names),
                writers=sorted({use["function"] for use in uses if use["role"] == "writes"} - {"(module)"}),
                shared=[change["name"] for change in census.changed if change["restored"]],
            )
        ]

    return _across(RELEASES, lab, describe)


@slow
def whole_grid(lab: Experiments) -> Results:
    return _across(STUDIED, lab, lambda there: there.matrix())


def without_each_patch(lab: Experiments, hazards: list[str]) -> list[Result]:
    pairs = itertools.product(guard.status(), hazards)
    return [lab.run(hazard, "guard", remedy_options={"without": patch}) for patch, hazard in pairs]


@slow
def ablation(lab: Experiments) -> Results:
    def failing(there: Experiments) -> list[str]:
        found = there.matrix(remedies="none")
        return [
            r.hazard for r in found if r.outcome not in ("ok", "unavailable") and r.hazard != "config-lost"
        ]

    return _across(STUDIED, lab, lambda there: without_each_patch(there, failing(there)))


@slow
def sweep(lab: Experiments) -> Results:
    return lab.gather(lab.sweep(remedy) for remedy in ("none", "guard"))


@slow
def soak(lab: Experiments) -> Results:
    def both(there: Experiments) -> list[Result]:
        return [there.study("soak", remedy=remedy, threads=8, operations=500) for remedy in ("none", "guard")]

    return _across(STUDIED, lab, both)


def recording(name: str) -> Results:
    return load(shipped("data") / "results" / f"{name}.json")


def record(names: list[str]) -> None:
    for name in names:
        require_choice("experiment", name, SLOW)
    lab = Experiments("full", "auto")
    for name in names or SLOW:
        print(f"recording {name}", file=sys.stderr, flush=True)
        results = SLOW[name](lab)
        for result in results:  # too large to ship by the thousand, and one example is a run away
            result.pop("tracebacks", None)
            if "workload" not in result:
                result.pop("timeline", None)
            elif result["workload"] == "attention":
                result.pop("batch_ends", None)
        results.header["command"] = f"python -m fxlab.notebook.slow {name}"
        results.save(shipped("data") / "results" / f"{name}{'-cuda' * (lab.device == 'cuda')}.json")


if __name__ == "__main__":
    record(sys.argv[1:])
