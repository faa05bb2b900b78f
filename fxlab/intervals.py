"""Intervals for the figures that the notebooks quote."""

from __future__ import annotations

import math
import operator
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
    launches: int

    def __str__(self) -> str:
        if not self.pairs:
            return "no figure (a run failed)"
        basis = f"{self.launches} launches" if self.launches > 1 else f"{self.pairs} rounds of one launch"
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f}, {basis})"


def speed_ratio(results: Results, arm: str, baseline: str) -> Ratio:
    """The speed of `arm` over that of `baseline` in the same round of `results`: a median, and an interval.

    A launch's rounds share its luck, such as where its memory lies. So with several launches, this is the
    median and the range of their own medians; with six, that range is a 97% interval. With one launch it is a
    95% bootstrap interval over the rounds, which does not say how another launch would differ.
    """
    launches = [
        list(map(operator.truediv, run.slice_ktok_s, peer.slice_ktok_s))
        for run in results.where(arm=arm)
        for peer in results.where(arm=baseline, seed=run.seed)
        if run.get("slice_ktok_s") and peer.get("slice_ktok_s")
    ]
    medians, pairs = list(map(statistics.median, launches)), sum(map(len, launches))
    if len(launches) == 1:
        resampler = random.Random(0)
        resampled = sorted(statistics.median(resampler.choices(launches[0], k=pairs)) for _ in range(1000))
        return Ratio(medians[0], resampled[25], resampled[974], pairs, 1)
    medians = medians or [math.nan]
    return Ratio(statistics.median(medians), min(medians), max(medians), pairs, len(launches))
