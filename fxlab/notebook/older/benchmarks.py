"""Slow experiments that only older notebooks show. Importing this adds them to the catalogue."""

import itertools
from typing import Any

from fxlab.experiment.catalogue import HUNT, SLOW, hunt_with, slow
from fxlab.experiment.experiments import Experiments
from fxlab.experiment.throughput import REMEDIES
from fxlab.remedies import STRATEGIES, WORKAROUNDS
from fxlab.results import Results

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

SLOW |= {
    "hunt": lambda lab: hunt_with(lab, list(HUNT), slices=5),
    "force-compile-alone": lambda lab: lab.bench(["guard", "force-compile"], workload="attention", slices=24),
    "flex-forced": lambda lab: lab.bench(
        ["none", *WORKAROUNDS, "guard"], workload="attention", forced=True, slices=0
    ),
    "attention-remedies": lambda lab: lab.bench(
        ["none", *STRATEGIES, "force-compile", "eager", "guard"], 2, workload="attention", slices=12
    ),
    "train-remedies": lambda lab: lab.bench(REMEDIES, slices=4),
    "targets-train": lambda lab: lab.bench(
        ["guard", PRECOMPILED, {**PRECOMPILED, "arm": "precompiled again"}, "processes"], 2, slices=20
    ),
    "targets-attention": lambda lab: lab.bench(
        ["guard", PRECOMPILED, "processes", "lock-every-call"], 2, workload="attention", slices=12
    ),
}


@slow
def goals(lab: Experiments) -> Results:
    wrappers = itertools.product((("C++", True), ("default", False)), ("guard", "processes"))
    arms = [{"arm": f"{r}, {name} wrapper", "remedy": r, "cpp_wrapper": cpp} for (name, cpp), r in wrappers]
    lab.bench(arms[::2], slices=0)  # or the first arm would pay for every arm's C++
    return lab.bench(arms, 3, slices=8)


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


@slow
def compile_modes(lab: Experiments) -> Results:
    """Torch's own way to move Inductor to another process. Unguarded, the caller would die in the compile."""
    modes = ("normal", "async+subprocess")
    pairs = [("force-compile", "normal"), *itertools.product(["guard"], modes)]
    folder = lab.kernel_cache()
    lab.study(
        "latency", remedy="guard", compile_mode="normal", cache_folder=folder, rounds=2
    )  # builds the C++
    latencies = [
        lab.study("latency", remedy=r, compile_mode=m, cache_folder=folder, rounds=20) for r, m in pairs
    ]
    arms = [{"arm": mode, "remedy": "guard", "compile_mode": mode, "release_gil": True} for mode in modes]
    return lab.gather([*latencies, *lab.bench(arms, cpp_wrapper=False, slices=2)])
