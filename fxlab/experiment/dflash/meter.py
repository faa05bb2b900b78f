"""Time each drafter's batches, and turn the times into Ktok/s."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...processes.jobs import wait_until
from ...results import timeline
from .settings import Settings

TURN_SECONDS = 7200  # every other arm compiles in the meantime


@dataclass
class Lap:
    """One drafter's run, on a clock that stops while other arms of the benchmark have the machine."""

    device: str
    began: float = 0.0
    warm_at: float | None = None
    paused: float = 0.0
    pid: int = field(default_factory=os.getpid)
    cpu_seconds: float = 0.0  # that the whole process spent in the slices
    batch_ends: list[float] = field(default_factory=list)
    slices: list[tuple[float, float, int]] = field(default_factory=list)  # start, end, batches
    losses: list[float] = field(default_factory=list)

    def now(self) -> float:
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)
        return timeline.current.now() - self.paused

    def begin(self) -> None:
        if self.device != "cpu":
            torch.cuda.set_device(self.device)
        self.began = self.began or self.now()  # a forced run has begun before its gate

    def count_batch(self) -> None:
        self.batch_ends.append(self.now())

    def time_slices(
        self, settings: Settings, meet: Callable[[], object], work_until: Callable[[float], None]
    ) -> None:
        """Steady state: from when every drafter has met every length, in slices that all start together."""
        meet()
        self.warm_at = self.now()
        for index in range(settings.slices):
            stopped = self.now()
            torch.cuda.empty_cache()  # the other arms need the GPU's memory; without CUDA it does nothing
            _wait_for_turn(index)
            meet()
            self.paused += self.now() - stopped
            start, before = self.now(), len(self.batch_ends)
            self.cpu_seconds -= time.process_time()
            work_until(start + settings.slice_seconds)
            self.slices.append((start, self.now(), len(self.batch_ends) - before))
            meet()
            self.cpu_seconds += time.process_time()


def _wait_for_turn(index: int) -> None:
    """A machine's speed drifts over seconds, so arms are compared in turns; see experiment.throughput."""
    folder = Path(os.environ["FXLAB_SCRATCH"])
    (folder / f"ready-{index}").touch()
    if not wait_until((folder / f"go-{index}").exists, TURN_SECONDS, poll=0.05):
        raise TimeoutError("this arm of the benchmark never got its turn")


def measure(settings: Settings, laps: list[Lap], deaths: dict[str, str]) -> dict[str, Any]:
    """A run with a death has no figure: its survivors' speed would pass for the remedy's."""
    rates, timed_seconds = [], 0.0
    for parts in [] if deaths else zip(*(lap.slices for lap in laps), strict=True):
        seconds = max(end - start for start, end, _ in parts)
        rates.append(sum(batches for *_, batches in parts) * settings.tokens_per_batch / seconds / 1000)
        timed_seconds += seconds
    warm_at = max((lap.warm_at for lap in laps if lap.warm_at is not None), default=None)
    cpu_seconds = sum({lap.pid: lap.cpu_seconds for lap in laps}.values())
    return {
        "busy_cores": round(cpu_seconds / timed_seconds, 3) if rates else None,
        "outcome": "crash" if deaths else "ok",
        "detail": "; ".join(f"{name}: {why}" for name, why in sorted(deaths.items())),
        "ktok_s": round(statistics.median(rates), 3) if rates else None,
        "slice_ktok_s": [round(rate, 3) for rate in rates],
        "warm_up_seconds": None if warm_at is None else round(warm_at - min(lap.began for lap in laps), 3),
        "survivors": 0 if deaths and settings.serial else settings.workers - len(deaths),
        "batch_ends": [[round(end, 3) for end in lap.batch_ends] for lap in laps],
        "losses": [[round(loss, 7) for loss in lap.losses] for lap in laps],
    }
