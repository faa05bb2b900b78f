"""Compare the speed of a few alternatives in one process, by taking turns."""

import random
import statistics
import time
from collections.abc import Callable, Mapping


def seconds_per_call(function: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def interleave(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in timers}
    for index in range(rounds):
        for name in random.Random(index).sample(list(timers), len(timers)):
            times[name].append(timers[name]())
    return times


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return round(statistics.median(a / b for a, b in zip(numerators, denominators, strict=True)), 4)
