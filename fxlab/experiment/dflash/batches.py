"""Target threads turn text into hidden states, a bounded distance ahead of the drafters."""

from __future__ import annotations

import copy
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

from .mask import sample_anchors
from .model import Target
from .settings import Settings

QUEUE_DEPTH = 2  # for each drafter
STEPS_PER_NEW_LENGTH = 2
WAIT_SECONDS = 600


class Batch(NamedTuple):
    tokens: Tensor
    anchors: Tensor
    hidden: Tensor


def warm_up_steps(settings: Settings) -> int:
    """By then every drafter has met every length."""
    return STEPS_PER_NEW_LENGTH * (len(settings.lengths) - 1) + len(settings.lengths)


def length_at(settings: Settings, step: int, worker: int) -> int:
    """New lengths turn up as training goes on, so recompiles come after the first steps."""
    available = settings.lengths[: step // STEPS_PER_NEW_LENGTH + 1]
    return available[(step + worker) % len(available)]


class Feed:
    """A batch depends only on its step and its drafter, so every way of running sees the same data."""

    def __init__(self, settings: Settings, target: Target, devices: list[str], workers: list[int]) -> None:
        self.settings = settings
        # Python's own reference manual: real English that every installation has.
        self._text = torch.tensor(list("\n".join(topics[name] for name in sorted(topics)).encode()))
        self._replicas = [
            (device, copy.deepcopy(target).to(device, torch.float32 if device == "cpu" else torch.bfloat16))
            for device in devices
        ]
        self._thread = threading.local()
        self._pool = ThreadPoolExecutor(len(devices), "target", initializer=self._take_replica)
        self._ordered: dict[tuple[int, int], Future[Batch]] = {}  # by step and drafter, until taken
        for step in range(QUEUE_DEPTH):
            for worker in workers:
                self._order(step, worker)

    def take(self, step: int, worker: int) -> Batch:
        """Raises what the target thread raised. A dead drafter stops ordering, and so blocks nobody."""
        batch = self._ordered.pop((step, worker)).result(WAIT_SECONDS)
        self._order(step + QUEUE_DEPTH, worker)
        return batch

    def wait_until_full(self) -> None:
        wait(list(self._ordered.values()), WAIT_SECONDS)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def make(self, step: int, worker: int, length: int) -> Future[Batch]:
        return self._pool.submit(self._make, step, worker, length)

    def _order(self, step: int, worker: int) -> None:
        self._ordered[step, worker] = self.make(step, worker, length_at(self.settings, step, worker))

    def _take_replica(self) -> None:
        self._thread.device, self._thread.target = self._replicas.pop()

    def _make(self, step: int, worker: int, length: int) -> Batch:
        generator = torch.Generator().manual_seed(hash((self.settings.seed, step, worker)) % 2**32)
        start = int(torch.randint(len(self._text) - length, (), generator=generator))
        tokens = self._text[start : start + length]
        anchors = sample_anchors(length, self.settings.anchors, self.settings.block, generator)
        with torch.no_grad():
            hidden = self._thread.target(tokens.to(self._thread.device))
        if hidden.is_cuda:  # or a batch would count as made while its GPU was still at work
            torch.cuda.current_stream(hidden.device).synchronize()
        return Batch(tokens, anchors, hidden)
