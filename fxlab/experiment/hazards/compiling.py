"""The holder is inside a compile, and the bystander calls a compiled function."""

from collections.abc import Callable
from typing import Any

import torch

from ..harness.stage import Stage


def step(x: torch.Tensor) -> torch.Tensor:
    return x.sin() * 2


def recompiling(stage: Stage) -> tuple[Any, Callable[[], None]]:
    """A function that is warm for vectors, and a holder that parks while recompiling it for a matrix."""
    fast = stage.compile(step, dynamic=False)
    fast(stage.ones(4))

    def holder() -> None:
        fast(stage.ones(4))  # the recompile is not this thread's first call
        stage.park_in_next_trace()
        stage.call("recompile", fast, step, stage.ones(2, 2))

    return fast, holder


def compile_vs_call(stage: Stage) -> None:
    fast, holder = recompiling(stage)
    stage.overlap(holder, lambda: stage.call("warm call", fast, step, stage.ones(4)))


def compile_vs_compile(stage: Stage) -> None:
    fast, holder = recompiling(stage)
    stage.overlap(holder, lambda: stage.call("recompile", fast, step, stage.ones(2, 2, 2)))


def duplicate_compile(stage: Stage, limit: str = "recompile_limit") -> None:
    """Both threads need the same graph. Two shapes fit a limit of two, unless one is compiled twice."""

    def call(what: str, length: int) -> None:
        setattr(torch._dynamo.config, limit, 2)
        stage.call(what, fast, step, stage.ones(length, shared=True))

    fast = stage.compile(step, parks=True, dynamic=False)
    stage.overlap(lambda: call("compile", 4), lambda: call("same shape", 4))
    call("a second shape", 5)


def accumulated_limit(stage: Stage) -> None:
    """The same against dynamo's other limit, which counts every entry of the cache, used or not."""
    duplicate_compile(stage, "accumulated_recompile_limit")
