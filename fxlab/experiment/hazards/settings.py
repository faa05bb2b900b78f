"""Process-wide switches that a compile turns, or saves and writes back."""

from collections.abc import Callable
from unittest import mock

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from ..harness.stage import Stage
from .compiling import step


def setting_stuck(stage: Stage) -> None:
    """A loader has changed the default dtype for a moment, and puts it back while a compile is under way."""

    def bystander() -> None:
        stage.note("puts the dtype setting back")
        torch.set_default_dtype(torch.float32)

    fast = stage.compile(step, parks=True)
    torch.set_default_dtype(torch.bfloat16)
    stage.overlap(lambda: stage.call("compile", fast, step, stage.ones(4).detach()), bystander)
    stage.require(
        torch.get_default_dtype() is torch.float32, "the dtype setting stays torch.bfloat16 for good"
    )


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
