"""What the guard and the watcher add to a warm call and to a compile, and how long install() takes."""

from __future__ import annotations

import multiprocessing
import operator
import os
import random
import statistics
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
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
CALLS = (
    "warm call",
    "module call",
    "warm call, dynamic=True",
    "warm call, torch.sin on the eager backend",
    "draw",
    "checkpoint of dropout, and its backward pass",
)
COMPILE = "cold compile of a small Llama-like model"
COMPILES_PER_SET = 3
CALLS_PER_TURN = 200
WAIT_SECONDS = 120


def _serve(arm: str, pipe: Connection) -> None:
    try:
        _time_each_request(arm, pipe)
    except Exception:
        pipe.send(traceback.format_exc())


def _time_each_request(arm: str, pipe: Connection) -> None:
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
    copy_of_step = FunctionType(
        step.__code__.replace(), step.__globals__
    )  # dynamo keeps graphs by code object
    functions = (
        torch.compile(step, backend="aot_eager"),
        torch.nn.Linear(4, 4),
        torch.compile(copy_of_step, backend="aot_eager", dynamic=True),
        torch.compile(torch.sin, backend="eager"),
        torch.rand_like,
        _checkpoint_dropout,
    )
    model = Target(Settings()).requires_grad_()  # RMSNorm, RoPE, grouped queries and a gated MLP
    while pipe.poll(WAIT_SECONDS):
        if (call := pipe.recv()) == COMPILE:
            # Most of the guard's work is in dynamo, so Inductor's time would only dilute the ratio.
            torch.compiler.reset()
            pipe.send(_seconds_per_call(torch.compile(model, backend="aot_eager"), torch.arange(16), 1))
        else:
            function = functions[CALLS.index(call)]
            calls = CALLS_PER_TURN // 10 if function is _checkpoint_dropout else CALLS_PER_TURN
            _seconds_per_call(function, x, calls // 4)  # the other arms have had the CPU's caches
            pipe.send(_seconds_per_call(function, x, calls))


def _checkpoint_dropout(x: torch.Tensor) -> None:
    checkpoint(torch.nn.functional.dropout, x.detach().requires_grad_(), use_reentrant=False).sum().backward()


def _seconds_per_call(function: Callable[[Any], object], x: torch.Tensor, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function(x)
    return (time.perf_counter() - start) / calls


def _answer(pipe: Connection) -> float:
    if not pipe.poll(WAIT_SECONDS):
        raise TimeoutError("an arm of the benchmark did not answer")
    if isinstance(answer := pipe.recv(), str):
        raise RuntimeError(f"an arm of the benchmark failed:\n{answer}")
    return answer


def perform(sets: int, rounds: int) -> dict[str, Any]:
    """A process's speed depends on how its memory happens to lie, so several sets of processes are used."""
    context = multiprocessing.get_context("fork")
    times: dict[tuple[str, str], list[float]] = {}
    installs: list[float] = []
    order = random.Random(0)
    for _ in range(sets):
        pipes = {arm: context.Pipe() for arm in ARMS}
        servers = [context.Process(target=_serve, args=(arm, pipes[arm][1]), daemon=True) for arm in ARMS]
        for arm, server in zip(ARMS, servers, strict=True):
            server.start()
            installs += [_answer(pipes[arm][0])] * (arm == "guard")
        # The compiles come last, since each throws away the graphs of the warm calls.
        for call in [*CALLS] * rounds + [COMPILE] * COMPILES_PER_SET:
            arms = ARMS[:3] if call == COMPILE else ARMS
            for arm in order.sample(arms, len(arms)):
                pipes[arm][0].send(call)
                times.setdefault((call, arm), []).append(_answer(pipes[arm][0]))
        for server in servers:
            server.kill()
            server.join(WAIT_SECONDS)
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
