"""A log with no race in it: three threads make the same mistake inside a compiled function."""

import threading
from typing import Any

import torch

from ..dflash.crew import Crew
from ..experiment.trial import keep_device_guard_alive


def perform() -> dict[str, Any]:
    keep_device_guard_alive()
    embed = torch.compile(lambda table, token: table[token], backend="eager")
    table, one_at_a_time = torch.zeros(10, 4), threading.Lock()
    embed(table, torch.tensor([0]))

    def drafter(worker: int) -> None:
        with one_at_a_time:
            embed(table, torch.tensor([10 + worker]))

    crew = Crew(3)
    crew.run(drafter)
    return {"outcome": "crash" if crew.deaths else "ok", "detail": next(iter(crew.deaths.values()), "")}
