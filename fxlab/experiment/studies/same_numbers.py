"""Do seeded trainers on threads get the losses that each gets alone? It has not run on two GPUs."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ...results.environment import gpu_count
from ...results.outcomes import Unavailable
from ..harness.child import set_up
from . import SHARED_GPU_REFUSAL

STEPS, WAIT_SECONDS = 20, 60


def _train(seed: int, device: str, in_step: Barrier) -> list[float]:
    if device != "cpu":
        torch.cuda.set_device(device)
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 1)).to(device)
    optimizer, losses = torch.optim.SGD(net.parameters(), 0.05), []
    for _ in range(STEPS):
        in_step.wait(WAIT_SECONDS)
        loss = checkpoint(net, torch.randn(8, 64, device=device), use_reentrant=False).square().mean()
        optimizer.zero_grad()
        try:
            loss.backward()
        except RuntimeError:
            in_step.abort()  # or the other trainer would wait for this one
            raise
        optimizer.step()
        losses.append(loss.item())
    return losses


def _draw_on_the_cpu(seed: int, device: str, in_step: Barrier) -> list[float]:
    """It sets no seed, because torch.manual_seed would also reach its current GPU, which is the trainer's."""
    for _ in range(STEPS):
        in_step.wait(WAIT_SECONDS)
        torch.randn(8, 64)
    return []


def perform(device: str, threads: str) -> dict[str, Any]:
    """`threads` is "have a GPU each", "share a device", or "train, and draw on the CPU"."""
    set_up("guard", device=device, own_rng=True)
    if threads == "have a GPU each" and gpu_count() < 2:
        raise Unavailable("needs two GPUs")
    devices = [device if device == "cpu" else f"cuda:{n * (threads == 'have a GPU each')}" for n in range(2)]
    works = list(enumerate([_train, _draw_on_the_cpu if threads.endswith("CPU") else _train]))
    alone, in_step = [work(seed, devices[seed], Barrier(1)) for seed, work in works], Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(work, seed, devices[seed], in_step) for seed, work in works]
        for error in (run.exception(STEPS * WAIT_SECONDS) for run in runs):
            if SHARED_GPU_REFUSAL in str(error):
                return {"outcome": "crash", "detail": str(error)}
        together = [run.result() for run in runs]
    if together != alone:
        return {"outcome": "wrong", "detail": "the threads' losses differ from those of serial runs"}
    return {"detail": f"all {sum(map(len, alone))} losses equal those of serial runs"}
