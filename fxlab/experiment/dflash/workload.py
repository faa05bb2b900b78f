"""One workload under one remedy, inside the throwaway process."""

from __future__ import annotations

import itertools
from typing import Any

from ...results.environment import gpu_count
from ...results.timeline import fx_flag
from ..harness.child import set_up
from . import devices, forward_only, processes, training
from .attention import Attention
from .process_setup import configure_process
from .settings import Settings


def perform(
    settings: Settings, remedy: str | bytes, folder: str | None, fill_cache: tuple[int, ...] = ()
) -> dict[str, Any]:
    """With `fill_cache`, only compile those lengths into the cache in `folder`, on this one thread."""
    configure_process(settings.intra_op_threads, folder)
    if remedy == "processes":
        return processes.run(settings)
    options: dict[str, Any] = {name: True for name in ("own_rng", "release_gil") if getattr(settings, name)}
    chosen = set_up(remedy, device=settings.device, **options)
    attention = Attention(settings, chosen)
    plan = devices.plan(settings.device, 1 if settings.one_gpu else gpu_count(), settings.workers)
    workload = training if settings.workload == "train" else forward_only
    early = settings.lengths[: settings.warm_lengths] if chosen.warm == "process" else ()
    for (worker, device), length in itertools.product(enumerate(plan.drafters), fill_cache or early):
        attention.enter_thread(worker)
        workload.warm_up(settings, attention, device, length)
    if fill_cache:
        return attention.counts()
    found = {**workload.run(settings, attention, plan), **attention.counts()}
    found["flag_left_set"] = fx_flag()  # uncompiled flex can leave it set, with no trace running
    if found["outcome"] == "ok" and found["eager_calls"] and remedy != "eager":
        found.update(outcome="uncompiled", detail=f"{found['eager_calls']} attention calls ran unfused")
    return found
