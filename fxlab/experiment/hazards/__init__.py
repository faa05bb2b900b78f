"""Forced overlaps of threads. Each is a function of a Stage, named after its id."""

import importlib
from collections.abc import Callable

# id: the module that holds it
HAZARDS = {
    "compile-vs-call": "compiling",
    "compile-vs-compile": "compiling",
    "trace-vs-call": "tracing",
    "trace-vs-module": "tracing",
    "trace-vs-trace": "tracing",
    "nested-trace": "tracing",
    "mask-vs-compile": "leaks",
    "rng-rewind": "leaks",
    "checkpoint-vs-draw": "leaks",
    "is-compiling-leak": "leaks",
    "copy-vs-compile": "leaks",
    "stream-vs-compile": "leaks",
    "config-leak": "config",
    "config-lost": "config",
    "duplicate-compile": "compiling",
    "accumulated-limit": "compiling",
    "setting-stuck": "settings",
    "stale-graph": "graphs",
    "recompute-vs-compile": "graphs",
    "limit-across-gpus": "graphs",
    "call-vs-export": "exporting",
    "anomaly-leak": "settings",
    "rng-restore-lost": "settings",
    "fullgraph-count": "counting",
    "cond-vs-compile": "tracing",
    "print-vs-export": "exporting",
    "load-vs-load": "exporting",
    "triton-autotuner": "autotuner",
    "caching-autotuner": "autotuner",
    "device-guard": "devices",
    "cudagraph-tls": "devices",
    "cudagraph-step": "devices",
}
# These make fake tensors on GPUs that a host may lack. Where CUDA works, torch would touch the real devices.
NEED_NO_GPU = ("limit-across-gpus",)


def load(hazard: str) -> Callable[..., None]:
    return getattr(importlib.import_module(f"{__name__}.{HAZARDS[hazard]}"), hazard.replace("-", "_"))
