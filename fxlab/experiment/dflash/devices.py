"""Which device each thread gets."""

from __future__ import annotations

from typing import NamedTuple

from ...errors import FxlabError, require_choice
from .settings import DEVICES

INCIDENT_TARGETS = 5


class Plan(NamedTuple):
    targets: list[str]  # one thread for each
    drafters: list[str]


def resolve(device: str, gpus: int) -> str:
    require_choice("device", device, DEVICES)
    if device == "cuda" and not gpus:
        raise FxlabError(
            "device 'cuda' was asked for, but this torch sees no GPU; use device 'cpu' or 'auto'"
        )
    return device if device != "auto" else "cuda" if gpus else "cpu"


def plan(device: str, gpus: int, drafters: int) -> Plan:
    """Targets take the first GPUs and drafters the next: five and three of eight. Too few are shared."""
    if resolve(device, gpus) == "cpu":
        return Plan(["cpu"] * 2, ["cpu"] * drafters)
    spare = min(max(gpus - drafters, 0), INCIDENT_TARGETS)
    return Plan(
        [f"cuda:{index}" for index in range(spare or gpus)],
        [f"cuda:{spare + index % (gpus - spare)}" for index in range(drafters)],
    )
