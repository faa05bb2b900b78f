"""The `train` workload: each drafter holds a replica, and gradients are averaged at every step."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..harness.crew import Crew
from .attention import Attention
from .batches import WAIT_SECONDS, Batch, Feed, warm_up_steps
from .devices import Plan
from .mask import draft_mask
from .meter import Lap, measure
from .model import Drafter, Target
from .settings import Settings

LEARNING_RATE = 1e-3


def seeded_models(settings: Settings) -> tuple[Target, Drafter]:
    torch.manual_seed(settings.seed)
    target = Target(settings)
    return target, Drafter(settings, target)


class Replica:
    """One copy of the drafter, with its optimiser."""

    def __init__(self, settings: Settings, model: Drafter, device: str, attention: Attention) -> None:
        self.settings, self.device, self.attention = settings, device, attention
        self.model: Any = copy.deepcopy(model).to(device)
        self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimiser = torch.optim.AdamW(self.parameters, LEARNING_RATE, fused=True)

    def backward(self, batch: Batch) -> float:
        tokens, anchors, hidden = (tensor.to(self.device) for tensor in batch)
        mask = draft_mask(anchors, len(tokens), self.settings.block)
        self.optimiser.zero_grad()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            loss = self.model(tokens, hidden, mask, self.attention)
        loss.backward()
        return loss.item()

    def flat_gradient(self) -> Tensor:
        return torch.cat([parameter.grad.flatten() for parameter in self.parameters])

    def use_mean_of(self, gradients: list[Tensor]) -> None:
        mean = gradients[0].to(self.device) / len(gradients)
        for gradient in gradients[1:]:
            mean.add_(gradient.to(self.device), alpha=1 / len(gradients))
        for parameter, part in zip(
            self.parameters, mean.split([p.numel() for p in self.parameters]), strict=True
        ):
            parameter.grad = part.view_as(parameter)

    def train(
        self, lap: Lap, feed: Feed, backward: Callable[[int], None], anyone: Callable[[bool], bool]
    ) -> None:
        """backward(step) leaves the averaged gradients in place; anyone(x) meets the others, and votes."""
        steps = itertools.count()

        def take_steps(count: int) -> None:
            for step in itertools.islice(steps, count):
                backward(step)
                self.optimiser.step()
                lap.count_batch()

        def work_until(deadline: float) -> None:
            take_steps(len(self.settings.lengths))  # whole rounds, so that every remedy does the same mix
            while not anyone(lap.now() >= deadline):
                take_steps(len(self.settings.lengths))
            feed.wait_until_full()  # a slice pays for the target's work too

        lap.begin()
        take_steps(max(self.settings.steps, warm_up_steps(self.settings)))
        feed.wait_until_full()
        lap.time_slices(self.settings, lambda: anyone(False), work_until)


def warm_up(settings: Settings, attention: Attention, device: str, length: int) -> None:
    """Take one step of this `length`, before the threads start."""
    target, model = seeded_models(settings)
    feed = Feed(settings, target, [device], [])
    Replica(settings, model, device, attention).backward(feed.make(0, 0, length).result(WAIT_SECONDS))
    feed.close()


def run(settings: Settings, attention: Attention, plan: Plan) -> dict[str, Any]:
    target, model = seeded_models(settings)
    workers = list(range(settings.workers))
    feed = Feed(settings, target, plan.targets, workers)
    crew = Crew(1 if settings.serial else settings.workers)
    replicas = [Replica(settings, model, device, attention) for device in plan.drafters[: crew.size]]
    laps = [Lap(device) for device in plan.drafters]

    def drafter(me: int) -> None:
        def backward(step: int) -> None:
            gradients = []
            for worker in workers if settings.serial else [me]:
                laps[worker].losses.append(replicas[me].backward(feed.take(step, worker)))
                gradients.append(replicas[me].flat_gradient())
            replicas[me].use_mean_of([gradient for offer in crew.meet(me, gradients) for gradient in offer])

        attention.enter_thread(me)
        replicas[me].train(laps[me], feed, backward, lambda vote: any(crew.meet(me, vote)))

    crew.run(drafter)
    feed.close()
    if settings.serial:  # each of the one thread's steps did every drafter's batch
        laps = [dataclasses.replace(laps[0], losses=lap.losses) for lap in laps]
    return measure(settings, laps, crew.deaths)
