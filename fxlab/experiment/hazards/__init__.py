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
# For each of the guard's patches, the hazards that it is there to stop.
NEEDED_FOR = {
    "tracing_flag": ["compile-vs-call", "compile-vs-compile"],
    "module_calls": ["trace-vs-module", "trace-vs-call"],
    "take_turns": ["trace-vs-trace", "cond-vs-compile", "print-vs-export"],
    "compiling_flag": ["is-compiling-leak"],
    "node_meta": ["mask-vs-compile"],
    "shared_generator": ["checkpoint-vs-draw"],
    "random_state": ["rng-rewind", "rng-restore-lost"],
    "config_layers": ["config-leak"],
    "duplicate_compiles": ["duplicate-compile", "accumulated-limit"],
    "global_settings": ["setting-stuck"],
    "stale_graphs": ["stale-graph"],
    "checkpoints": ["recompute-vs-compile"],
    "limit_per_gpu": ["limit-across-gpus"],
    "export_isolation": ["call-vs-export"],
    "anomaly_mode": ["anomaly-leak"],
    "fullgraph_count": ["fullgraph-count"],
    "export_load": ["load-vs-load"],
    "dynamo_flags": ["copy-vs-compile"],
    "graph_inputs": ["stream-vs-compile"],
    "triton_autotuner": ["triton-autotuner"],
    "inductor_kernels": ["caching-autotuner"],
    "cuda_graphs": ["cudagraph-tls"],
    "cuda_graph_steps": ["cudagraph-step"],
    "device_guard": ["device-guard"],
}


def load(hazard: str) -> Callable[..., None]:
    return getattr(importlib.import_module(f"{__name__}.{HAZARDS[hazard]}"), hazard.replace("-", "_"))
