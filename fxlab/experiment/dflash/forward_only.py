"""The `attention` workload: free-running threads call compiled flex, forward only."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from ...results.outcomes import Invalid, Wrong
from ..harness import gates
from ..harness.crew import Crew, span
from .attention import Attention
from .devices import Plan
from .mask import draft_mask, sample_anchors
from .meter import Lap, measure
from .settings import Settings

GATE_SECONDS = 120
LONGEST_STAY_SECONDS = 0.6


def inputs(settings: Settings, length: int, device: str = "cpu") -> tuple[Any, ...]:
    """Random queries, keys and values, and a mask."""
    generator = torch.Generator().manual_seed(settings.seed + length)
    anchors = sample_anchors(length, settings.anchors, settings.block, generator)
    queries, dtype = settings.tokens_per_batch, torch.float32 if device == "cpu" else torch.bfloat16
    shapes = [(settings.heads, queries), *[(settings.kv_heads, length + queries)] * 2]
    q, k, v = (
        torch.randn(1, *shape, settings.head_dim, generator=generator).to(device, dtype) for shape in shapes
    )
    return q, k, v, draft_mask(anchors.to(device), length, settings.block)


def dense_attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
    return scaled_dot_product_attention(q, k, v, attn_mask=mask.dense(), enable_gqa=True)


def warm_up(settings: Settings, attention: Attention, device: str, length: int) -> None:
    """Make one call of this `length`, before the threads start."""
    attention(*inputs(settings, length, device))


def attend_freely(
    settings: Settings,
    attention: Attention,
    batches: list[Any],
    worker: int,
    lap: Lap,
    meet: Callable[[], object],
) -> None:
    """Go through the lengths once, compiling; wait for the others; then go around them until time is up."""

    def attend(index: int) -> Any:
        out = attention(*batches[index % len(batches)])
        lap.count_batch()
        return out

    def work_until(deadline: float) -> None:
        while True:
            for index in range(len(batches)):  # whole rounds, so that every remedy does the same mix
                attend(index + worker)
            if lap.now() >= deadline:
                return

    lap.begin()
    pace, outputs = random.Random(f"{settings.seed} {worker}"), []
    for index in range(len(batches)):
        if settings.racing_lengths is not None:
            for turn in [worker] if index < settings.racing_lengths else range(settings.workers):
                meet()
                if turn == worker:
                    outputs.append(attend(index))
            continue
        outputs.append(attend(index))
        # Each moves on at its own time, so one compiles while the others make warm calls.
        move_on_at = lap.now() + pace.uniform(0, LONGEST_STAY_SECONDS)
        while index < len(batches) - 1 and lap.now() < move_on_at:
            attend(index)
    for batch, got in zip(batches, outputs, strict=True):
        if not torch.allclose(got, dense_attention(*batch), atol=1e-4 if got.is_cpu else 5e-2):
            raise Wrong("flex_attention differs from dense attention")
    lap.time_slices(settings, meet, work_until)


def run(settings: Settings, attention: Attention, plan: Plan) -> dict[str, Any]:
    batches = {
        device: [inputs(settings, n, device) for n in settings.lengths] for device in set(plan.drafters)
    }
    crew = Crew(1 if settings.serial else settings.workers)
    laps = [Lap(device) for device in plan.drafters[: crew.size]]
    gate = _Gate(crew)

    def drafter(worker: int) -> None:
        device = plan.drafters[worker]
        attention.enter_thread(worker)
        if settings.forced:
            laps[worker].begin()
            gate.play(worker, lambda index: attention(*batches[device][index]))
        if not (settings.forced and crew.deaths):  # a run with a death gets no figure, so timing it is wasted
            attend_freely(
                settings, attention, batches[device], worker, laps[worker], lambda: crew.meet(worker)
            )

    crew.run(drafter)
    found = measure(settings, laps, crew.deaths)
    if settings.forced and not crew.deaths and gate.ended_by not in ("done", "waiting"):
        reason = "the other drafters were slow" if gate.ended_by else "drafter-0 never traced its recompile"
        found.update(outcome=Invalid.outcome, detail=reason)
    return {**found, "waited": gate.ended_by == "waiting"}


class _Gate:
    """First calls take turns. Then drafter-0 parks in a recompile while the others make a warm call."""

    def __init__(self, crew: Crew) -> None:
        self.crew, self.ended_by = crew, ""
        self._parked, self._first_call = threading.Event(), threading.Lock()
        self._through: list[int] = []

    def play(self, worker: int, attend: Callable[[int], object]) -> None:
        with self._first_call:
            attend(0)
        self.crew.meet(worker)
        try:
            if worker == 0:
                gates.in_next_trace(self._park)
                attend(1)
            elif self._parked.wait(GATE_SECONDS):
                with span("warm call"):
                    attend(0)
        finally:
            self._parked.set()
        self._through.append(worker)
        self.crew.meet(worker)  # a recompile of their own would look like a wait for drafter-0

    def _park(self) -> None:
        def others_through() -> bool:
            return len(self._through) + len(self.crew.deaths) >= self.crew.size - 1

        with span("paused in Tracer.trace"):
            self._parked.set()
            self.ended_by = gates.hold(others_through, self.crew.threads[1:], GATE_SECONDS)
