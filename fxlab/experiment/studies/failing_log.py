"""A log with no race in it: three threads make the same mistake inside a compiled function."""

import threading
from typing import Any

import torch

from ..harness.child import set_up
from ..harness.crew import Crew


def scale_for_bucket(x: torch.Tensor, scales: list[int], bucket: int) -> torch.Tensor:
    return x * scales[bucket]


def perform() -> dict[str, Any]:
    set_up()
    fast, one_at_a_time = torch.compile(scale_for_bucket, backend="eager", dynamic=False), threading.Lock()

    def drafter(worker: int) -> None:
        with one_at_a_time:
            fast(torch.ones(4), [1, 2], 2)

    crew = Crew(3)
    crew.run(drafter)
    return {"outcome": "crash" if crew.deaths else "ok", "detail": next(iter(crew.deaths.values()), "")}
