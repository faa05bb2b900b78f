"""What the guard and the watcher add to a call that compiles nothing, and how long install() takes."""

from __future__ import annotations

import functools
import multiprocessing
import os
import statistics
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

from ...tools.exec.arming import patch_torch, watch
from ...tools.watch.plan import Plan
from ..harness.child import set_up
from ..hazards.compiling import step
from .soak import new_function
from .timing import interleave, median_ratio, seconds_per_call

ARMS = ("plain", "plain again", "guard", "watch", "guard and watch")
CALLS = (
    "warm call",
    "module call",
    "warm call, dynamic=True",
    "warm call, torch.sin on the eager backend",
    "draw",
)
CALLS_PER_TURN = 200
WAIT_SECONDS = 120


def _serve(arm: str, pipe: Connection) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # cores differ in speed
    start = time.perf_counter()
    set_up("guard" if "guard" in arm else "none")
    pipe.send(time.perf_counter() - start)
    if "watch" in arm:
        plan = Plan("guard" in arm, os.path.join(os.environ["FXLAB_SCRATCH"], f"{arm}.json"), "", {})
        patch_torch(plan, watch(plan, [], is_child=False))
    torch.set_num_threads(1)
    # The guard puts its kernels before every draw only once a compile has met another thread.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    x = torch.ones(4)
    functions = (
        torch.compile(step, backend="aot_eager"),
        torch.nn.Linear(4, 4),
        torch.compile(new_function(), backend="aot_eager", dynamic=True),
        torch.compile(torch.sin, backend="eager"),
        torch.rand_like,
    )
    while pipe.poll(WAIT_SECONDS):
        call = functools.partial(functions[pipe.recv()], x)
        seconds_per_call(call, CALLS_PER_TURN // 4)  # the other arms have had the CPU's caches
        pipe.send(seconds_per_call(call, CALLS_PER_TURN))


def _ask(pipe: Connection, index: int) -> float:
    pipe.send(index)
    return _answer(pipe)


def _answer(pipe: Connection) -> float:
    if not pipe.poll(WAIT_SECONDS):
        raise TimeoutError("an arm of the benchmark did not answer")
    return float(pipe.recv())


def perform(sets: int, rounds: int) -> dict[str, Any]:
    """A process's speed depends on how its memory happens to lie, so several sets of processes are used."""
    context = multiprocessing.get_context("fork")
    times: dict[tuple[str, str], list[float]] = {(call, arm): [] for call in CALLS for arm in ARMS}
    installs: list[float] = []
    for _ in range(sets):
        pipes = {arm: context.Pipe() for arm in ARMS}
        servers = [context.Process(target=_serve, args=(arm, pipes[arm][1]), daemon=True) for arm in ARMS]
        for arm, server in zip(ARMS, servers, strict=True):
            server.start()
            installs += [_answer(pipes[arm][0])] * (arm == "guard")
        for index, call in enumerate(CALLS):
            timers = {arm: functools.partial(_ask, pipes[arm][0], index) for arm in ARMS}
            for arm, measured in interleave(timers, rounds).items():
                times[call, arm] += measured
        for server in servers:
            server.kill()
            server.join(WAIT_SECONDS)
    rows = [
        {
            "call": call,
            "arm": arm,
            "microseconds": round(statistics.median(measured) * 1e6, 3),
            "ratio": median_ratio(measured, times[call, "plain"]),
        }
        for (call, arm), measured in times.items()
    ]
    return {"rows": rows, "install_seconds": round(statistics.median(installs), 2)}
