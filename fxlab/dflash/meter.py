"""Turn the times at which batches ended into Ktok/s."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .settings import Settings


@dataclass
class Lap:
    """One drafter's run."""

    began: float = 0.0
    steady_from: float | None = None
    batch_ends: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)


def measure(settings: Settings, laps: list[Lap], deaths: dict[str, str]) -> dict[str, Any]:
    """Steady state starts when every drafter has met every length. A run with a death has no figure."""
    starts = [lap.steady_from for lap in laps if lap.steady_from is not None]
    steady = [end for lap in laps if lap.steady_from is not None for end in lap.batch_ends if end > lap.steady_from]
    rate = len(steady) * settings.tokens_per_batch / (max(steady) - min(starts)) / 1000 if steady else None
    return {
        "outcome": "crash" if deaths else "ok",
        "detail": "; ".join(f"{name}: {why}" for name, why in sorted(deaths.items())),
        "ktok_s": None if deaths or rate is None else round(rate, 3),
        "warm_up_seconds": round(min(starts) - min(lap.began for lap in laps), 3) if starts else None,
        "steady_from": min(starts, default=None),
        "survivors": 0 if deaths and settings.serial else settings.workers - len(deaths),
        "batch_ends": [[round(end, 3) for end in lap.batch_ends] for lap in laps],
        "losses": [[round(loss, 7) for loss in lap.losses] for lap in laps],
    }
