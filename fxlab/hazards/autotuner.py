"""Two threads launch one autotuned Triton kernel. The CUDA path has not run on a GPU."""

import importlib.util
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..outcomes import Unavailable
from ..rig.stage import Stage


def triton_autotuner(stage: Stage) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for package in ("triton", "numpy"):
        if importlib.util.find_spec(package) is None:
            raise Unavailable(f"needs {package}, which is not installed")
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    import triton

    from .kernel import add_one

    if device == "cpu":
        add_one.run = _one_at_a_time(add_one.run)  # the interpreter is itself unsafe under threads
    gates: list[Callable[[], None]] = []

    def time_config(launch: Callable[[], None], quantiles: list[float]) -> list[float]:
        launch()
        if gates:
            gates.pop()()
        return [1.0] * len(quantiles)

    configs = [triton.Config({"BLOCK": size}) for size in (16, 32)]
    tuned = triton.autotune(configs, key=["n"], restore_value=["values"], do_bench=time_config)(add_one)

    def launch(what: str, n: int) -> None:
        values = torch.zeros(n, device=device)
        stage.note(what, "begin")
        tuned[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](values, n)
        stage.note(what, "end")
        stage.require((values == 1).all(), f"{what} left wrong values")

    launch("first tuning", 32)
    gates.append(lambda: stage.park("in Autotuner.run"))
    stage.overlap(lambda: launch("tuning a new size", 64), lambda: launch("tuned launch", 32))


def _one_at_a_time(run: Callable[..., Any]) -> Callable[..., Any]:
    lock = threading.Lock()

    def locked(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return run(*args, **kwargs)

    return locked
