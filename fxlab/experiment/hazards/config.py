"""Dynamo's config: shared by all threads up to torch 2.11, and private to each from 2.12."""

import contextvars
import functools
from collections.abc import Callable

import torch
from torch._dynamo import config
from torch.nn.attention.flex_attention import flex_attention

from ..harness.stage import Stage

Gate = Callable[[], None]
WATCHED = ("recompile_limit", "assume_static_by_default", "allow_empty_graphs", "capture_scalar_outputs")


def inside_patch(gate: Gate) -> None:
    with config.patch(recompile_limit=32):
        gate()


@config.patch(recompile_limit=32)
def inside_decorator(gate: Gate) -> None:
    gate()


def inside_dynamic_call(gate: Gate) -> None:
    torch.compile(lambda: torch.compiler.disable(gate)(), backend="eager", dynamic=True)()


def inside_eager_flex(gate: Gate) -> None:
    # What eager flex_attention, cond and scan wrap their work in.
    with flex_attention.__globals__["setup_compilation_env"]():
        gate()


WAYS_TO_PATCH = {
    "patch": inside_patch,
    "decorator": inside_decorator,
    "dynamic": inside_dynamic_call,
    "flex": inside_eager_flex,
}


def config_leak(stage: Stage, via: str = "patch") -> None:
    """Two threads patch the same setting, and the first one in is the first one out."""

    def settings() -> dict[str, object]:
        return {name: getattr(config, name) for name in WATCHED}

    def bystander_gate() -> None:
        mine = settings()
        stage.outlast_holder()
        seen.append(settings() == mine)

    before, inside = settings(), WAYS_TO_PATCH[via]
    seen: list[bool] = []
    stage.overlap(lambda: inside(lambda: stage.park("in a config patch")), lambda: inside(bystander_gate))
    stale = [f"{name} = {value}" for name, value in settings().items() if value != before[name]]
    stage.require(not stale, f"both patches have ended, but these stay: {', '.join(stale)}")
    stage.require(all(seen), "the bystander's patch was undone while it was still inside")


def config_lost(stage: Stage, copy_context: bool = False) -> None:
    def worker() -> None:
        stage.note(f"sees recompile_limit = {config.recompile_limit}")
        stage.require(config.recompile_limit == 40, f"the worker sees {config.recompile_limit}, and not 40")

    config.recompile_limit = 40
    stage.note("sets recompile_limit = 40")
    stage.alone(
        "bystander", functools.partial(contextvars.copy_context().run, worker) if copy_context else worker
    )
