"""Two threads share one autotuned Triton kernel."""

import importlib.util
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from ...results.outcomes import Unavailable
from ..harness import gates
from ..harness.crew import span
from ..harness.stage import Stage


def _needs(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise Unavailable(f"needs {package}, which is not installed")


def triton_autotuner(stage: Stage) -> None:
    _needs("triton", "numpy")
    device = stage.device
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    import triton

    from .kernel import add_one

    if device == "cpu":
        add_one.run = _one_at_a_time(add_one.run)  # the interpreter is itself unsafe under threads

    def time_config(launch: Callable[[], None], quantiles: list[float]) -> list[float]:
        launch()
        stage.park("in Autotuner.run")
        return [1.0] * len(quantiles)

    configs = [triton.Config({"BLOCK": size}) for size in (16, 32)]
    tuned = triton.autotune(configs, key=["n"], restore_value=["values"], do_bench=time_config)(add_one)

    def launch(what: str, n: int) -> None:
        values = torch.zeros(n, device=device)
        with span(what):
            tuned[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](values, n)
        stage.require((values == 1).all(), f"{what} left wrong values")

    launch("first tuning", 32)
    stage.overlap(lambda: launch("tuning a new size", 64), lambda: launch("tuned launch", 32))


def _one_at_a_time(run: Callable[..., Any]) -> Callable[..., Any]:
    lock = threading.Lock()

    def locked(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return run(*args, **kwargs)

    return locked


class _Launcher:
    """Stands in for a compiled kernel, so that no GPU is needed."""

    store_cubin, cache_hash, n_regs, n_spills, shared = False, "", 0, 0, 0

    def __init__(self, config: Any, gate: Callable[[], None]) -> None:
        self._config, self._gate = config, gate

    @property
    def config(self) -> Any:
        """Read once the launch has seen that there is a launcher, and before it takes it."""
        self._gate()
        return self._config

    def __call__(self, launches: list[str], stream: int) -> None:
        launches.append("launched")


def caching_autotuner(stage: Stage) -> None:
    """The holder is launching a kernel, and the bystander caches it, as each Inductor compile does."""
    _needs("triton")
    import triton
    from torch._inductor.runtime import hints, triton_heuristics
    from torch._inductor.triton_bundler import TritonBundler

    from .kernel import add_one

    stage.covers = "stand-in launchers"
    meta = {"device": hints.DeviceProperties("cuda", 0, 132, 90), "signature": {}, "constants": {}}
    config = triton.Config({"BLOCK": 16})
    kernel = triton_heuristics.CachingAutotuner(
        add_one, meta, [config], None, [], False, hints.HeuristicType.POINTWISE, inductor_meta={}
    )
    kernel.launchers = [_Launcher(config, lambda: stage.park("in CachingAutotuner.run"))]
    launches: list[str] = []

    def holder() -> None:
        kernel.run(launches, stream=0)
        stage.require(launches, "the kernel did not run")

    def bystander() -> None:
        stage.note("caches the kernel")
        TritonBundler._static_autotuners = []
        with gates.at_each("call", "__getstate__", lambda _: stage.outlast_holder()):
            TritonBundler.put_static_autotuner("add_one", kernel)
        stage.require(len(TritonBundler._static_autotuners) == 1, "the kernel was not cached")

    stage.overlap(holder, bystander)
