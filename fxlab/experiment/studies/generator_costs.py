"""What shared_generator costs, on the CPU. Each ratio is a median over rounds, with the arms in turn."""

import os
import statistics
import threading
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ... import guard
from ...processes.usage import memory_mb

WAIT_SECONDS = 600
CALLS: dict[str, Callable[[], object]] = {
    "a tiny draw": lambda: torch.rand(4),
    "get_rng_state": torch.get_rng_state,
    "manual_seed": lambda: torch.manual_seed(0),
    "a tiny checkpoint and its backward": lambda: checkpoint(
        nn.functional.dropout, torch.ones((), requires_grad=True), use_reentrant=False
    ).backward(),
}


def _time_calls() -> list[float]:
    return [min(timeit.repeat(call, number=100, repeat=15)) for call in CALLS.values()]


def _time_a_draw_beside_a_thread() -> list[float]:
    def wake_the_guard() -> None:
        torch.get_rng_state()  # which is freed at once

    with ThreadPoolExecutor(1) as pool:
        pool.submit(wake_the_guard).result(WAIT_SECONDS)
        return [min(timeit.repeat(CALLS["a tiny draw"], number=100, repeat=100))]


def _train(seed: int | None) -> None:
    if seed is not None:
        torch.manual_seed(seed)
    block = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.Dropout(0.1))))
    for _ in range(20):
        checkpoint(block, torch.ones(128, 256), use_reentrant=False).square().mean().backward()


def _time_training() -> list[float]:
    times = []
    for seeds in ((1, 2), (None, None)):
        with ThreadPoolExecutor(2) as pool:
            start = time.perf_counter()
            list(pool.map(_train, seeds, timeout=WAIT_SECONDS))
            times.append(time.perf_counter() - start)
    return times


def _ratios(measure: Callable[[], list[float]], rounds: int, top: Any, bottom: Any) -> list[float]:
    """The times under install(**top), over those under install(**bottom). None stands for plain torch."""

    def under(options: Any) -> list[float]:
        if options is not None:
            guard.install(**options)
        try:
            return measure()
        finally:
            guard.uninstall()

    pairs = [zip(under(top), under(bottom), strict=True) for _ in range(rounds)]
    ratios = [[ours / theirs for ours, theirs in pair] for pair in pairs]
    return [statistics.median(column) for column in zip(*ratios, strict=True)]


def _growth_mb(draws: int) -> list[float]:
    """The growth after each tenth of the `draws`, which two threads make while one keeps a saved state."""

    def draw(keeps_a_state: bool) -> None:
        kept = torch.get_rng_state() if keeps_a_state else None
        for _ in range(10):
            for _ in range(draws // 20):
                torch.rand(1)
            in_step.wait(WAIT_SECONDS)
        del kept

    guard.install()
    sizes = [memory_mb(os.getpid(), False)]
    in_step = threading.Barrier(2, lambda: sizes.append(memory_mb(os.getpid(), False)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(draw, (True, False), timeout=WAIT_SECONDS))
    return [size - sizes[0] for size in sizes[1:]]


def perform(rounds: int = 9, draws: int = 1_000_000) -> dict[str, Any]:
    """Time each arm `rounds` times, and follow the memory through so many `draws`."""
    torch.set_num_threads(1)
    names = [f"one thread: {name}" for name in CALLS] + ["a tiny draw beside a thread"]
    costs = _ratios(_time_calls, rounds, {}, None) + _ratios(_time_a_draw_beside_a_thread, rounds, {}, None)
    speeds = _ratios(_time_training, rounds, {"own_rng": True}, {})
    return {
        "time against plain": dict(zip(names, costs, strict=True)),
        "speed against own_rng": dict(zip(("seeded trainers", "unseeded trainers"), speeds, strict=True)),
        "memory growth in MB": _growth_mb(draws),
    }
