"""Dynamo's cache serves the wrong graph, or none, because of what another thread did."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import checkpoint

from ...results.outcomes import Uncompiled
from ..harness.crew import span
from ..harness.stage import Stage


def stale_graph(stage: Stage) -> None:
    """The bystander calls eval() after the holder's trace, and before dynamo builds its guards."""

    def holder() -> None:
        with span("compiles in training mode"):
            fast(x)
        if not model.training:  # the one-thread control has not called eval() yet
            stage.require(torch.equal(fast(x), x), "dropout stays on in eval mode")

    def bystander() -> None:
        stage.note("model.eval()")
        model.eval()

    model, x = torch.nn.Dropout(0.5), stage.ones(64, shared=True)
    fast = stage.compile(lambda x: model(x), parks=True)
    stage.overlap(holder, bystander)
    stage.require(stage.runs_compiled(fast, x, x), "dropout stays on in eval mode")


def recompute_vs_compile(stage: Stage) -> None:
    """The bystander's new length falls between the holder's forward pass and its backward pass."""

    def block(x: torch.Tensor) -> torch.Tensor:
        # The static graph and the dynamic one save different tensors of one shape, as two layouts can.
        return (weight.T @ x.T).sin().T if statically_known_true(len(x) % 4 == 0) else (x @ weight).sin()

    def holder() -> None:
        x = stage.ones(8, 8, shared=True)
        loss = checkpoint(fast, x, use_reentrant=False).sum()
        stage.park("before the backward pass")
        [got], [expected] = torch.autograd.grad(loss, x), torch.autograd.grad(block(x).sum(), x)
        stage.require(torch.allclose(got, expected, atol=1e-4), "the recompute gave a wrong gradient")

    weight = torch.linspace(-1, 1, 64, device=stage.device).view(8, 8)
    fast = stage.compile(block)
    stage.overlap(holder, lambda: stage.call("a new length", fast, block, stage.ones(6, 8)))


def limit_across_gpus(stage: Stage) -> None:
    """Each of two GPUs needs five graphs. Fake tensors cause real recompiles, and run nothing."""

    def is_compiled(x: torch.Tensor) -> torch.Tensor | None:
        return x * 2 if torch.compiler.is_dynamo_compiling() else None

    def work(gpu: int) -> None:
        for length in range(2, 7):
            with FakeTensorMode():
                x = torch.empty(length, device=f"cuda:{gpu}")
            if fast(x) is None:
                raise Uncompiled(f"a GPU's graph number {length - 1} was refused, and ran in eager mode")
        stage.note("has five graphs")

    def holder() -> None:
        work(6)
        stage.park("between steps")

    stage.covers = "fake GPUs"
    compiled = torch.compile(is_compiled, backend=lambda *_: lambda *inputs: inputs, dynamic=False)
    fast = stage.remedy.wrap(compiled, is_compiled)
    stage.overlap(holder, lambda: work(7))
