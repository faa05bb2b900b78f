"""The holder exports a program, or loads one."""

import io

import torch

from ..harness import gates
from ..harness.crew import span
from ..harness.stage import Stage


def print_vs_export(stage: Stage) -> None:
    """repr() sets the modes aside for a moment, and export keeps some of its modes in a global."""

    class Model(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            stage.park("in export")
            return x.clone().mul_(2) + 1

    def holder() -> None:
        program = torch.export.export(Model(), (stage.ones(2),))
        stage.require(program.module()(stage.ones(2)).tolist() == [3, 3], "the exported program is wrong")

    def bystander() -> None:
        stage.note("prints a tensor")
        with gates.at_each("call", "_str_intern", lambda _: stage.outlast_holder()):
            repr(stage.ones(1))

    stage.overlap(holder, bystander)


def call_vs_export(stage: Stage) -> None:
    """An export puts fake tensors in the place of the model's own weights."""

    class Model(torch.nn.Linear):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            if x is not request:
                stage.park("in export")
            return super().forward(x)

    def bystander() -> None:
        with span("calls the model"):
            answer = model.forward(request)
        stage.require(type(answer) is torch.Tensor, f"the model's answer is a {type(answer).__name__}")

    model, request = Model(2, 2), torch.ones(2)
    stage.overlap(lambda: torch.export.export(model, (torch.ones(2),)), bystander)


def load_vs_load(stage: Stage) -> None:
    saved, x = io.BytesIO(), stage.ones(2)
    torch.export.save(torch.export.export(torch.nn.Tanh(), (x,)), saved)

    def load() -> None:
        with span("export.load"):
            program = torch.export.load(io.BytesIO(saved.getvalue()))
        stage.require(torch.equal(program.module()(x), x.tanh()), "the loaded program is wrong")

    def holder() -> None:
        with gates.at_each("call", "deserialize_graph", lambda _: stage.park("in export.load")):
            load()

    stage.overlap(holder, load)
