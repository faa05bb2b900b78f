"""State that torch keeps in the storage of one thread, and then needs on another."""

import functools
from typing import Any

import torch

from ...results.environment import gpu_count
from ...results.outcomes import Unavailable
from ..harness.stage import Stage
from .compiling import step


def device_guard(stage: Stage) -> None:
    """Threads compile strictly one after another. The fault is a use after free, so its form varies."""
    if gpu_count() or not torch.backends.cuda.is_built():
        raise Unavailable("needs a CUDA build of torch on a machine with no GPU")
    fast = stage.compile(step, dynamic=False)
    for length, name in enumerate(("holder", "bystander", "bystander-2", "bystander-3"), start=2):
        stage.alone(name, functools.partial(stage.call, "compile", fast, step, stage.ones(length)))


def cudagraph_tls(stage: Stage) -> None:
    (_thread_state if stage.device == "cpu" else _real_graphs)(stage)


def cudagraph_step(stage: Stage) -> None:
    """Torch's own decision whether a step's outputs may be overwritten. No graph is recorded."""
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    stage.covers = "the decision only"
    manager = object.__new__(CUDAGraphTreeManager)
    manager.running_forwards_with_pending_backwards = False
    fast, x = stage.compile(step), stage.ones(4)
    fast(x)

    def holder() -> None:
        manager.update_generation()
        stage.park("between two graphs of one step")
        stage.require(not manager.can_start_new_generation(), "another thread's call has ended this step")

    stage.overlap(holder, lambda: stage.call("warm call", fast, step, x))


def _thread_state(stage: Stage) -> None:
    """Torch's own lookup of a thread's trees, and its own reuse of recordings. Recording is a stand-in."""
    from torch._inductor import compile_fx, cudagraph_trees

    def record(model: Any, inputs: Any, *_: Any, **options: Any) -> Any:
        owner = cudagraph_trees.get_container(options["device_index"])
        return lambda inputs: owner

    def call() -> None:
        stage.note("looks up its CUDA graph trees")
        mine = cudagraph_trees.get_container(0)
        stage.require(replay([]) is mine, "it replays another thread's recording, and so shares its buffers")

    stage.covers = "thread state only"
    cudagraph_trees.cudagraphify_impl = record
    replay = compile_fx.cudagraphify(
        step, device_index=0, stack_traces=[], is_backward=False, is_inference=True
    )
    call()
    stage.alone("bystander", call)


def _real_graphs(stage: Stage) -> None:
    """The bystander records and replays in the middle of the holder's step."""
    has_recorded = False  # the holder parks only once it has graphs of its own

    @torch.compiler.disable
    def between_graphs() -> None:
        if has_recorded:
            stage.park("between two graphs of one step")

    def two_graphs(x: torch.Tensor) -> torch.Tensor:
        first = step(x)
        between_graphs()
        return step(first) + first

    fast = stage.remedy.wrap(torch.compile(two_graphs, mode="reduce-overhead", dynamic=False), two_graphs)

    def call(what: str, value: float, length: int = 4) -> None:
        x = torch.full((length,), value, device=stage.device)
        stage.note(what)
        stage.require(torch.allclose(fast(x), step(step(x)) + step(x)), f"{what} gave a wrong value")

    def first_calls(value: float, length: int = 4) -> None:
        for what in ("warm up", "record", "replay"):
            call(what, value, length)

    def holder() -> None:
        nonlocal has_recorded
        first_calls(1.0)
        has_recorded = True
        call("replay", 2.0)

    first_calls(0.5)
    # The incident's assertion comes only on a graph's first call, so a worker has to meet a new shape.
    stage.alone("worker", lambda: first_calls(4.0, length=8))
    stage.overlap(holder, lambda: first_calls(3.0))
