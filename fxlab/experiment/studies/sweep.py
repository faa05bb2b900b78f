"""Park one Inductor compile in every function that it enters; at each, a bystander does ordinary work."""

from __future__ import annotations

import random
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ...results.outcomes import Invalid, summary
from ..dflash.process_setup import configure_process
from ..harness import gates
from ..harness.child import set_up
from ..harness.stage import Stage
from ..hazards.compiling import step
from ..hazards.leaks import causal_blocks

STAGES = {
    "torch._dynamo": "dynamo",
    "torch._functorch": "AOTAutograd",
    "torch.fx": "FX",
    "torch._inductor": "Inductor",
}
PATIENCE = 30


def model(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x @ weight).relu().sum()


class Bystander:
    """Makes a warm call, a module call, a block mask and a random draw."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.layer, self.x = stage, torch.nn.Linear(4, 4), torch.ones(4)
        self.fast = stage.compile(step)
        self.expected = self.fast(self.x), self.layer(self.x), causal_blocks()
        self.tracebacks: dict[str, str] = {}  # one for each error
        self.draws: list[tuple[dict[str, Any], tuple[float, float]]] = []

    def visit(self, stop: dict[str, Any]) -> None:
        self.stage.remedy.enter_thread()
        tasks: dict[str, Callable[[], object]] = {
            "warm call": lambda: self.stage.runs_compiled(self.fast, self.x, self.expected[0]),
            "module call": lambda: torch.equal(self.layer(self.x), self.expected[1]),
            "block mask": lambda: torch.equal(causal_blocks(), self.expected[2]),
            "random draw": lambda: self.draw_for(stop),
        }
        for name, task in tasks.items():
            stop["doing"] = name
            try:
                stop[name] = stop.get(name, "ok") if task() else "wrong"
            except Exception as error:
                stop[name], stop["error"] = "crash", summary(error)
                self.tracebacks.setdefault(summary(error), traceback.format_exc())
        del stop["doing"]

    def draw_for(self, stop: dict[str, Any]) -> bool:
        self.draws.append((stop, draw()))
        return True  # judged once the compile has ended

    def mark_rewound_draws(self) -> None:
        """A draw was rewound if its number comes up again, during the compile or after it."""
        later = {value for _ in range(len(self.draws) + 1) for value in draw()}
        for stop, values in reversed(self.draws):
            if later.intersection(values):
                stop["random draw"] = "wrong"
            later.update(values)


def draw() -> tuple[float, float]:
    return torch.rand((), dtype=torch.float64).item(), random.random()


def perform(remedy: str, every: int = 1) -> dict[str, Any]:
    """`every` thins the sweep: park in one of each so many distinct functions."""
    configure_process()
    chosen = set_up(remedy)
    stage = Stage(chosen, PATIENCE)
    bystander = Bystander(stage)
    fast = torch.compile(model, dynamic=False, options={"fx_graph_cache": False})
    fast(torch.ones(2, 3), torch.ones(3, 3, requires_grad=True))  # lazy imports hold a lock of their own
    entered: set[str] = set()
    stops: list[dict[str, Any]] = []
    threads: list[threading.Thread] = []

    def park_in_new_functions(frame: FrameType, event: str, _: object) -> None:
        module = frame.f_globals.get("__name__", "") if event == "call" else ""
        part = STAGES.get(".".join(module.split(".")[:2]))
        name = f"{module}.{frame.f_code.co_qualname}"
        if part is None or name in entered or frame.f_code.co_name.startswith("<"):
            return
        entered.add(name)
        if len(entered) % every:
            return
        stops.append(stop := {"function": name, "part": part})
        threads.append(thread := threading.Thread(target=bystander.visit, args=(stop,), daemon=True))
        thread.start()
        if (why := gates.hold(lambda: not thread.is_alive(), [thread], PATIENCE)) != "done":
            stop[stop.get("doing", "random draw")] = "waiting" if why == "waiting" else "invalid"

    inputs = torch.ones(4, 3), torch.ones(3, 3, requires_grad=True)

    def holder() -> None:
        with gates.listening(park_in_new_functions):
            got = fast(*inputs)
        stage.require(torch.allclose(got, model(*inputs)), "the holder's own result is wrong")

    stage.alone("holder", holder)
    for thread in threads:
        thread.join(PATIENCE)
    if not stops or any(thread.is_alive() for thread in threads):
        raise Invalid("the compile was never paused, or a bystander never finished")
    bystander.mark_rewound_draws()
    found = {**stage.outcome(), "stops": stops, "tracebacks": bystander.tracebacks}
    for outcome in ("invalid", "wrong", "crash"):
        if failed := sum(outcome in stop.values() for stop in stops):
            found.update(outcome=outcome, detail=f"{outcome} at {failed} of {len(stops)} stops")
    return found
