"""Dynamo's real guards on a GPU's index use up the recompile limit. The tensors are fake."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ..harness.child import set_up
from ..harness.stage import Stage
from ..hazards.compiling import step


def perform(gpus: list[int], lengths: int, recompile_limit: int = 8) -> dict[str, Any]:
    stage = Stage(set_up("guard"), patience=60)
    torch._dynamo.config.recompile_limit = recompile_limit
    ran: list[str] = []

    def backend(graph: Any, inputs: Any) -> Any:
        stage.graphs += 1

        def run(x: torch.Tensor) -> Any:
            ran.append(str(x.device))
            return graph(x)

        return run

    fast, calls = torch.compile(step, backend=backend, dynamic=False), []
    with FakeTensorMode():
        inputs = [torch.empty(2 + n, device=f"cuda:{gpu}") for n in range(lengths) for gpu in gpus]
    for x in inputs:
        ran.clear()
        fast(x)
        calls.append({"fake_device": str(x.device), "length": len(x), "compiled": bool(ran)})
    eager = sum(not call["compiled"] for call in calls)
    return {
        "outcome": "uncompiled" if eager else "ok",
        "compiles": stage.graphs,
        "eager_calls": eager,
        "calls": calls,
    }
