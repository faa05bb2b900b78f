"""Intervals for the figures that the notebooks quote."""

from __future__ import annotations

import math
import random
import statistics
from typing import NamedTuple

from .results import Results

Z_95 = 1.96


def rate_interval(hits: int, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval, which stays honest at 0 of n and n of n."""
    centre = (hits + Z_95**2 / 2) / (trials + Z_95**2)
    half = Z_95 * math.sqrt(hits * (trials - hits) / trials + Z_95**2 / 4) / (trials + Z_95**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)


class Ratio(NamedTuple):
    median: float
    low: float
    high: float
    pairs: int

    def __str__(self) -> str:
        if not self.pairs:
            return "no figure (a run failed)"
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f}, {self.pairs} pairs)"


def speed_ratio(results: Results, arm: str, baseline: str) -> Ratio:
    """The median of arm / baseline over slices of the same turn, with a 95% bootstrap interval."""
    ratios = [
        ours / theirs
        for run in results.where(arm=arm)
        for peer in results.where(arm=baseline, seed=run.seed)
        for ours, theirs in zip(run.get("slice_ktok_s", []), peer.get("slice_ktok_s", []), strict=False)
    ]
    if not ratios:
        return Ratio(math.nan, math.nan, math.nan, 0)
    resampler = random.Random(0)
    medians = sorted(statistics.median(resampler.choices(ratios, k=len(ratios))) for _ in range(1000))
    return Ratio(statistics.median(ratios), medians[25], medians[974], len(ratios))
