"""Dynamo's config: shared by all threads up to torch 2.11, and private to each from 2.12."""

from collections.abc import Callable

from torch._dynamo import config

from ..harness.stage import Stage

WATCHED = ("recompile_limit", "assume_static_by_default", "allow_empty_graphs", "capture_scalar_outputs")


def inside_patch(gate: Callable[[], None]) -> None:
    with config.patch(recompile_limit=32):
        gate()


def config_leak(stage: Stage) -> None:
    """Two threads patch the same setting, and the first one in is the first one out."""

    def settings() -> dict[str, object]:
        return {name: getattr(config, name) for name in WATCHED}

    def bystander_gate() -> None:
        mine = settings()
        stage.outlast_holder()
        seen.append(settings() == mine)

    before = settings()
    seen: list[bool] = []
    stage.overlap(
        lambda: inside_patch(lambda: stage.park("in a config patch")), lambda: inside_patch(bystander_gate)
    )
    stale = [f"{name} = {value}" for name, value in settings().items() if value != before[name]]
    stage.require(not stale, f"both patches have ended, but these stay: {', '.join(stale)}")
    stage.require(all(seen), "the bystander's patch was undone while it was still inside")


def config_lost(stage: Stage) -> None:
    def worker() -> None:
        stage.note(f"sees recompile_limit = {config.recompile_limit}")
        stage.require(config.recompile_limit == 40, f"the worker sees {config.recompile_limit}, and not 40")

    config.recompile_limit = 40
    stage.note("sets recompile_limit = 40")
    stage.alone("bystander", worker)
