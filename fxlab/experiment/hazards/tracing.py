"""The holder is inside a symbolic trace of the user's own."""

from collections.abc import Callable

import torch
from torch import fx, nn

from ...results.outcomes import Invalid, Wrong
from ...results.timeline import fx_flag
from ..harness import gates
from ..harness.crew import span
from ..harness.stage import Stage
from .compiling import recompiling, step

INCIDENT_ERROR = "Detected that you are using FX to symbolically trace a dynamo-optimized function"


def trace(stage: Stage, midway: Callable[[], None]) -> None:
    """Trace a small model, call midway() between its layers, and check the graph."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.ReLU()

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            x = self.first(x)
            midway()
            return self.second(x)

    with span("symbolic_trace"):
        graph = fx.symbolic_trace(Model()).graph
    steps = [node.target for node in graph.nodes]
    stage.require(steps == ["x", "first", "second", "output"], f"the traced graph is {steps}")


def parked_trace(stage: Stage) -> Callable[[], None]:
    return lambda: trace(stage, lambda: stage.park("in Tracer.trace"))


def trace_vs_call(stage: Stage) -> None:
    layer, x = nn.Linear(4, 4, device=stage.device), stage.ones(4)
    fast_step, fast_layer = stage.compile(step), stage.compile(layer)
    fast_step(x), fast_layer(x)

    def bystander() -> None:
        stage.call("compiled function", fast_step, step, x)
        stage.call("compiled module", fast_layer, layer.forward, x)

    stage.overlap(parked_trace(stage), bystander)


def trace_vs_module(stage: Stage) -> None:
    layer, x = nn.Linear(4, 4, device=stage.device), stage.ones(4)
    expected = layer(x)

    def bystander() -> None:
        with span("plain module"):
            got = layer(x)
        stage.require(
            isinstance(got, torch.Tensor) and torch.equal(got, expected), "the module gave a wrong value"
        )

    stage.overlap(parked_trace(stage), bystander)


def trace_vs_trace(stage: Stage) -> None:
    module_call = nn.Module.__call__
    stage.overlap(parked_trace(stage), lambda: trace(stage, stage.outlast_holder))
    stage.require(nn.Module.__call__ is module_call, "nn.Module.__call__ stays patched for good")
    stage.require(not fx_flag(), "the flag stays set for good")


def nested_trace(stage: Stage) -> None:
    """No race: one thread traces a compiled function, which torch must refuse."""
    fast = stage.compile(step)
    if fast is step:
        raise Invalid("nothing is compiled, so there is nothing to refuse")
    stage.note("trace a compiled function")
    try:
        fx.symbolic_trace(lambda x: fast(x))
    except Exception as error:
        if INCIDENT_ERROR not in str(error):
            raise Wrong(
                f"the safety check is lost: the trace went on, to a {type(error).__name__}"
            ) from error
        stage.note("torch refuses, as it should")
    else:
        raise Wrong("the safety check is lost: torch traced a compiled function without a word")


def cond_vs_compile(stage: Stage) -> None:
    """An eager cond traces its own backward on every step, and finds the holder's tracer in a global."""

    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    def train_step() -> None:
        x = stage.ones(2)
        with span("eager cond"):
            torch.cond(x.sum() > 0, sine, step, (x,)).sum().backward()
        stage.require(x.grad is not None and torch.allclose(x.grad, x.cos()), "the gradient is wrong")

    for _ in range(2):
        train_step()

    def bystander() -> None:
        gates.in_next_trace(stage.outlast_holder)
        train_step()

    stage.overlap(recompiling(stage)[1], bystander)
