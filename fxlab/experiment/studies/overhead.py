"""What the guard and the watcher add to a warm call and to a compile, and how long install() takes."""

from __future__ import annotations

import contextlib
import multiprocessing
import operator
import os
import random
import statistics
import threading
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ...tools.exec.arming import patch_torch, watch
from ...tools.watch.plan import Plan
from ..dflash.model import Target
from ..dflash.settings import Settings
from ..harness.child import set_up
from ..hazards.compiling import step

ARMS = ("plain", "plain again", "guard", "watch", "guard and watch")
CHECKPOINT = "checkpoint of dropout, and its backward pass"
COMPILE = "cold compile of a small Llama-like model"
COMPILES_PER_SET = 3
CALLS_PER_TURN = 200
WAIT_SECONDS = 120

# In an arm's process, what it times, by name. COMPILE's entry is the model to compile.
_functions: dict[str, Callable[[torch.Tensor], object]] = {}


def _prepare(arm: str) -> tuple[float, list[str]]:
    """Make this process the `arm`'s. Returns how long the remedy took to apply, and the calls' names."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # cores differ in speed
    start = time.perf_counter()
    set_up("guard" if "guard" in arm else "none")
    seconds = time.perf_counter() - start
    if "watch" in arm:
        plan = Plan("guard" in arm, os.path.join(os.environ["FXLAB_SCRATCH"], f"{arm}.json"), "", {})
        patch_torch(plan, watch(plan, [], is_child=False))
    torch.set_num_threads(1)
    # The guard puts its kernels before every draw only once a compile has met another thread.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    step_again = FunctionType(step.__code__.replace(), step.__globals__)  # dynamo keeps graphs by code object
    calls = {
        "warm call": torch.compile(step, backend="aot_eager"),
        "module call": torch.nn.Linear(4, 4),
        "warm call, dynamic=True": torch.compile(step_again, backend="aot_eager", dynamic=True),
        "warm call, torch.sin on the eager backend": torch.compile(torch.sin, backend="eager"),
        "draw": torch.rand_like,
        CHECKPOINT: _checkpoint_dropout,
    }
    _functions.update(calls)
    _functions[COMPILE] = Target(Settings()).requires_grad_()  # RMSNorm, RoPE, grouped queries, a gated MLP
    return seconds, list(calls)


def _take_turn(call: str) -> float:
    """In an arm's process, return the seconds that this `call` takes."""
    function = _functions[call]
    if call == COMPILE:
        # Most of the guard's work is in dynamo, so Inductor's time would only dilute the ratio.
        torch.compiler.reset()
        return _seconds_per_call(torch.compile(function, backend="aot_eager"), torch.arange(16), 1)
    x, calls = torch.ones(4), CALLS_PER_TURN // 10 if call == CHECKPOINT else CALLS_PER_TURN
    _seconds_per_call(function, x, calls // 4)  # the other arms have had the CPU's caches
    return _seconds_per_call(function, x, calls)


def _checkpoint_dropout(x: torch.Tensor) -> None:
    checkpoint(torch.nn.functional.dropout, x.detach().requires_grad_(), use_reentrant=False).sum().backward()


def _seconds_per_call(function: Callable[[Any], object], x: torch.Tensor, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function(x)
    return (time.perf_counter() - start) / calls


def perform(sets: int, rounds: int) -> dict[str, Any]:
    """A process's speed depends on how its memory happens to lie, so several sets of processes are used."""
    times: dict[tuple[str, str], list[float]] = {}
    installs: list[float] = []
    order = random.Random(0)
    for _ in range(sets):
        with contextlib.ExitStack() as stack:
            pools = {arm: stack.enter_context(multiprocessing.get_context("fork").Pool(1)) for arm in ARMS}
            prepared = {arm: pools[arm].apply_async(_prepare, [arm]).get(WAIT_SECONDS) for arm in ARMS}
            install, calls = prepared["guard"]
            installs.append(install)
            # The compiles come last, since each throws away the graphs of the warm calls.
            for call in calls * rounds + [COMPILE] * COMPILES_PER_SET:
                arms = ARMS[:3] if call == COMPILE else ARMS
                for arm in order.sample(arms, len(arms)):
                    seconds = pools[arm].apply_async(_take_turn, [call]).get(WAIT_SECONDS)
                    times.setdefault((call, arm), []).append(seconds)
    rows = [
        {
            "call": call,
            "arm": arm,
            "microseconds": round(statistics.median(measured) * 1e6, 3),
            "ratio": round(statistics.median(map(operator.truediv, measured, times[call, "plain"])), 4),
        }
        for (call, arm), measured in sorted(times.items())
    ]
    return {"rows": rows, "install_seconds": round(statistics.median(installs), 2)}
