"""Process-wide switches that a compile turns, or saves and writes back."""

from collections.abc import Callable
from unittest import mock

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from ..harness.stage import Stage
from .compiling import step

# Its name, how to set it, how to read it, its usual value, and another.
SETTING = "dtype", torch.set_default_dtype, torch.get_default_dtype, torch.float32, torch.bfloat16


def setting_stuck(stage: Stage) -> None:
    """A loader has changed a setting for a moment, and puts it back while a compile is under way."""
    setting, put, get, usual, other = SETTING

    def bystander() -> None:
        stage.note(f"puts the {setting} setting back")
        put(usual)

    expected, fast = get(), stage.compile(step, parks=True)
    put(other)
    stage.overlap(lambda: stage.call("compile", fast, step, stage.ones(4).detach()), bystander)
    stage.require(get() == expected, f"the {setting} setting stays {other} for good")


def parking_in_aot_autograd(stage: Stage) -> Callable[[], object]:
    """A holder that parks where AOTAutograd first runs the graph."""

    @torch.compiler.allow_in_graph
    def gate(x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, FunctionalTensor):
            stage.park("in AOTAutograd")
        return x + 1

    fast = stage.compile(lambda x: gate(x))
    return lambda: fast(stage.ones(4))


def anomaly_leak(stage: Stage) -> None:
    """The freeze that follows from this is in data/cases/anomaly_leak.py."""

    def bystander() -> None:
        node = stage.ones(1).sin().grad_fn
        stage.note(f"anomaly mode is {'on' if torch.is_anomaly_enabled() else 'off'}")
        stage.require(not node.metadata, "autograd ran Python for anomaly mode, in a thread that never asked")

    stage.overlap(parking_in_aot_autograd(stage), bystander)


def rng_restore_lost(stage: Stage) -> None:
    """Checkpointing restores CUDA's generator to replay dropout."""

    def replays() -> bool:
        state, first = torch.cuda.get_rng_state(), torch.rand(4, device=stage.device)
        torch.cuda.set_rng_state(state)
        return torch.equal(torch.rand(4, device=stage.device), first)

    def passes_the_request_on() -> bool:
        with mock.patch.object(torch.cuda.random, "_lazy_call") as to_the_device:
            torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))
        return to_the_device.called

    def bystander() -> None:
        stage.note("torch.cuda.set_rng_state")
        works = passes_the_request_on() if stage.device == "cpu" else replays()
        stage.require(works, "torch.cuda.set_rng_state did nothing")

    stage.covers = "the request only" if stage.device == "cpu" else ""
    stage.overlap(parking_in_aot_autograd(stage), bystander)
