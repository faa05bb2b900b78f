"""Try to hurt a bystander with each piece of shared state: at every stop of the census, it does real work."""

from __future__ import annotations

import copy
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ..harness.child import set_up
from ..harness.stage import Stage
from ..hazards.compiling import step
from ..hazards.leaks import causal_blocks
from . import census


def perform(activity: str, remedy: str, every: int = 25) -> dict[str, Any]:
    stage = Stage(set_up(remedy), patience=60)
    net, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)), torch.arange(4.0)
    fast, graph = stage.compile(lambda x: net(x).square().sum()), torch.fx.symbolic_trace(net)

    def cosine(x: torch.Tensor) -> torch.Tensor:
        return x.cos()

    def eager_cond() -> Any:
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(torch.cond(leaf.sum() > 0, step, cosine, (leaf,)).sum(), leaf)[0].tolist()

    def hooked_call() -> Any:
        with net.register_forward_hook(lambda module, given, out: out + 1):
            return copy.deepcopy(net)(x).tolist()

    tasks: dict[str, Callable[[], object]] = {
        "compiled step": lambda: (
            torch.autograd.grad(fast(x), net[0].bias)[0].tolist(),
            stage.observe(fast, x)[1],
        ),
        "hooked copy of a module": hooked_call,
        "rebuilt graph": lambda: torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))(x).tolist(),
        "eager cond": eager_cond,
        "block mask": lambda: causal_blocks().tolist(),
        "printing": lambda: repr(x),
    }
    expected, failed = {}, Counter[str]()

    def warm_up() -> None:
        expected.update({name: task() for name, task in [*tasks.items()] * 2})

    def visit() -> None:
        for name, task in tasks.items():
            try:
                failed[name] += task() != expected[name]
            except Exception:
                failed[name] += 1
                stage.tracebacks.setdefault(name, traceback.format_exc())

    found = census.stop_and_look(activity, every, warm_up, visit)
    hurt = ", ".join(f"{name} at {count} stops" for name, count in (+failed).items())
    return {**found, "outcome": "wrong" if hurt else "ok", "detail": hurt, "tracebacks": stage.tracebacks}
