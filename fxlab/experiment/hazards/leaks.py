"""A compile changes state that the bystander uses without calling anything compiled."""

import copy
import random
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ...results.outcomes import Invalid
from ..harness.crew import span
from ..harness.stage import Stage
from .compiling import recompiling, step


def causal_blocks(device: str = "cpu") -> torch.Tensor:
    return create_block_mask(lambda b, h, q, kv: kv <= q, None, None, 256, 256, device=device).to_dense()


def mask_vs_compile(stage: Stage) -> None:
    class StayAtFirstSort(TorchFunctionMode):
        reached = False

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if "sort" in func.__name__ and not self.reached:
                self.reached = True
                stage.outlast_holder()
            return func(*args, **(kwargs or {}))

    def bystander() -> None:
        with span("create_block_mask"), StayAtFirstSort() as gate:
            blocks = causal_blocks(stage.device)
        if not gate.reached:
            raise Invalid("create_block_mask never reached its gate")
        stage.require(torch.equal(blocks, expected), "the block mask is wrong")

    expected = causal_blocks(stage.device)
    stage.overlap(recompiling(stage)[1], bystander)


def rng_rewind(stage: Stage) -> None:
    def draw() -> dict[str, float]:
        drawn = {"torch": torch.rand((), dtype=torch.float64).item(), "Python": random.random()}
        if stage.device != "cpu":  # dynamo saves the current device's generator, which is the bystander's
            drawn["CUDA"] = torch.rand((), dtype=torch.float64, device=stage.device).item()
        stage.note(f"draws {drawn['torch']:.4f}")
        return drawn

    def bystander() -> None:
        first = draw()
        stage.outlast_holder()
        repeated = [name for name, value in draw().items() if value == first[name]]
        stage.require(not repeated, f"the same number was drawn twice, from {' and from '.join(repeated)}")

    stage.overlap(recompiling(stage)[1], bystander)


def checkpoint_vs_draw(stage: Stage) -> None:
    def block(x: torch.Tensor) -> torch.Tensor:
        stage.park("in a checkpointed block")
        return torch.nn.functional.dropout(x)

    def holder() -> None:
        x = torch.ones(256, requires_grad=True)  # on the CPU, whose generator all threads share
        y = checkpoint(block, x, use_reentrant=False)
        y.sum().backward()
        stage.require(x.grad is not None and x.grad.equal(y), "the gradient has another dropout mask")

    def bystander() -> None:
        stage.note(f"draws {torch.rand(()).item():.4f}")

    stage.overlap(holder, bystander)


def is_compiling_leak(stage: Stage) -> None:
    def bystander() -> None:
        answer = torch.compiler.is_compiling()
        stage.note(f"is_compiling() is {answer}")
        stage.require(not answer, "is_compiling() is True in a thread that is not compiling")

    stage.overlap(recompiling(stage)[1], bystander)


def copy_vs_compile(stage: Stage) -> None:
    template, copies = torch.fx.symbolic_trace(step), []

    def bystander() -> None:
        stage.note("copies a GraphModule")
        copies.append(copy.deepcopy(template))

    stage.overlap(recompiling(stage)[1], bystander)
    for copied in copies:
        stage.call("the copy", stage.compile(copied), step, stage.ones(4))


def stream_vs_compile(stage: Stage) -> None:
    """The holder is in a warm call whose graph is about to look up a stream. The bystander compiles."""

    def on_stream(x: torch.Tensor, stream: Any) -> torch.Tensor:
        with stream:
            return x + 1

    def backend(graph: Any, inputs: Any) -> Any:
        def run(*args: Any) -> Any:
            stage.park("in a warm call")
            return graph(*args)

        return run

    fast = stage.remedy.wrap(torch.compile(on_stream, backend=backend), on_stream)
    x, stream = torch.ones(1), torch.Stream("cpu")
    fast(x, stream)
    stage.overlap(
        lambda: stage.require(fast(x, stream).item() == 2, "the warm call gave a wrong value"),
        lambda: stage.call("compile", stage.compile(step), step, stage.ones(4)),
    )
