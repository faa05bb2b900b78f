"""The incident's pattern on a tiny function, with no gates: cheap enough to estimate a crash rate."""

from __future__ import annotations

import random
import time
from typing import Any

import torch

from ...results.outcomes import Wrong
from ..harness.child import set_up
from ..harness.crew import Crew
from ..harness.stage import Stage
from ..hazards.compiling import step

LENGTHS = (2, 3, 4)
MOST_CALLS_PER_LENGTH = 60
OTHER_WORK_SECONDS = 0.001  # the rest of a training step, during which a thread leaves the GIL free


def perform(remedy: str, threads: int, seed: int) -> dict[str, Any]:
    chosen = set_up(remedy)
    stage, crew = Stage(chosen, patience=60), Crew(threads)
    fast = stage.compile(step, dynamic=False)
    eager_calls: list[None] = []
    if chosen.warm == "process":
        fast(torch.ones(LENGTHS[0]))

    def drafter(worker: int) -> None:
        chosen.enter_thread()
        torch._dynamo.config.recompile_limit = threads * len(LENGTHS)  # duplicates are another hazard
        pace = random.Random(f"{seed} {worker}")
        for length in LENGTHS:
            x = torch.ones(length)
            for _ in range(pace.randint(1, MOST_CALLS_PER_LENGTH)):
                got, compiled = stage.observe(fast, x)
                if not torch.allclose(got, step(x)):
                    raise Wrong("a call returned a wrong value")
                if not compiled:
                    eager_calls.append(None)
                time.sleep(OTHER_WORK_SECONDS)

    crew.run(drafter)
    return {
        "outcome": "crash" if crew.deaths else "uncompiled" if eager_calls else "ok",
        "detail": next(iter(crew.deaths.values()), ""),
        "survivors": threads - len(crew.deaths),
        "compiles": stage.graphs,
        "eager_calls": len(eager_calls),
    }
