"""No gates: threads compile, trace and call at random, switching as often as Python allows."""

from __future__ import annotations

import contextlib
import faulthandler
import queue
import random
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ...results.outcomes import summary
from ...results.timeline import fx_flag
from ..harness.child import set_up
from ..harness.crew import daemon, run_to_the_end
from ..harness.stage import Stage
from ..hazards.compiling import step
from ..hazards.leaks import causal_blocks
from ..hazards.settings import SETTINGS
from .sweep import draw

SWITCH_SECONDS = 1e-5
MOMENT_SECONDS = 0.03  # for which a setting stays changed
FROZEN_SECONDS = 30


def new_function() -> Any:
    """Dynamo caches by code object, so a copy of the code has to be compiled afresh."""
    return FunctionType(step.__code__.replace(), step.__globals__)


def perform(remedy: str, threads: int, operations: int, seed: int = 0) -> dict[str, Any]:
    chosen = set_up(remedy)
    stage = Stage(chosen, patience=60)
    x, net = torch.linspace(0, 1, 4), torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    warm, net_x, blocks, module_call = stage.compile(step), net(x), causal_blocks(), torch.nn.Module.__call__
    step_x = warm(x)

    shared = stage.compile(lambda rows: net(rows).sum())
    gradient = torch.autograd.grad(shared(x), net[0].weight)[0]

    def backward_through_shared_weights() -> bool:
        shared(x).backward()  # into the one .grad, under its lock
        return torch.allclose(torch.autograd.grad(shared(x), net[0].weight)[0], gradient)

    def compile_with_backward() -> bool:
        leaf = x.clone().requires_grad_()
        out = stage.compile(new_function(), dynamic=True)(leaf)
        out.sum().backward()
        return torch.allclose(out, step_x) and torch.allclose(leaf.grad, 2 * x.cos())

    heavy: dict[str, Callable[[], object]] = {
        "compile": lambda: stage.runs_compiled(stage.compile(new_function()), x, step_x),
        "compile with backward": compile_with_backward,
        "symbolic_trace": lambda: torch.allclose(torch.fx.symbolic_trace(net)(x), net_x),
        "make_fx": lambda: torch.allclose(make_fx(step)(x)(x), step_x),
    }
    draws: list[float] = []

    def keep_a_draw() -> bool:
        draws.extend(draw())
        return True  # judged at the end

    light: dict[str, Callable[[], object]] = {
        "warm call": lambda: stage.runs_compiled(warm, x, step_x),
        "module call": lambda: torch.allclose(net(x), net_x),
        "shared backward": backward_through_shared_weights,
        "block mask": lambda: torch.equal(causal_blocks(), blocks),
        "random draw": keep_a_draw,
        "is_compiling": lambda: not torch.compiler.is_compiling(),
    }
    log: list[tuple[str, str]] = []

    moments: queue.Queue[str | None] = queue.Queue()

    def change_settings() -> None:
        """As a model's loader does. The value must hold for the moment, and stay put back afterwards."""
        while name := moments.get(timeout=10 * FROZEN_SECONDS):
            put, get, usual, other = SETTINGS[name]
            before = get()
            put(other)
            time.sleep(MOMENT_SECONDS)
            log.append(("setting", "ok" if before == at_first[name] != get() else "wrong"))
            put(usual)

    def work(number: int) -> None:
        chosen.enter_thread()
        choices = random.Random(f"{seed} {number}")
        for operation in range(number, operations, threads):
            faulthandler.dump_traceback_later(FROZEN_SECONDS, exit=True)  # a freeze holds the GIL
            if operation >= threads and operation % 6 == 0:
                moments.put(choices.choice(list(SETTINGS)))
            for name in [choices.choice(list(heavy)), *choices.choices(list(light), k=10)]:
                try:
                    log.append((name, "ok" if {**heavy, **light}[name]() else "wrong"))
                except Exception as error:
                    # Torch means to refuse this when the loader throws that switch between the two passes.
                    if "previously generated during the forward function" in str(error):
                        log.append((name, "refused"))
                        continue
                    log.append((name, "crash"))
                    stage.tracebacks.setdefault(summary(error)[:80], traceback.format_exc())

    static_by_default = torch._dynamo.config.assume_static_by_default
    at_first = {name: get() for name, (_, get, *_) in SETTINGS.items()}
    (loader := daemon("loader", change_settings)).start()
    sys.setswitchinterval(SWITCH_SECONDS)
    run_to_the_end(*(daemon(f"worker-{number}", work, number) for number in range(threads)))
    moments.put(None)
    loader.join(FROZEN_SECONDS)
    faulthandler.cancel_dump_traceback_later()
    intact = False
    with contextlib.suppress(RuntimeError):  # a half-restored precision cannot even be read
        intact = all(get() == at_first[name] for name, (_, get, *_) in SETTINGS.items())
    intact = (
        intact
        and torch.nn.Module.__call__ is module_call
        and torch._dynamo.config.assume_static_by_default == static_by_default
    )
    outcomes = Counter(outcome for _, outcome in log)
    counts = {
        "compiles_and_traces": sum(name in heavy for name, _ in log),
        "other_calls": sum(name in light for name, _ in log),
        "settings_changed": sum(name == "setting" for name, _ in log),
        "errors": outcomes["crash"],
        "refused_backwards": outcomes["refused"],
        "wrong_values": outcomes["wrong"],
        "repeated_draws": len(draws) - len(set(draws)),
        "left_broken": fx_flag() or not intact,
    }
    wrong = counts["wrong_values"] or counts["repeated_draws"] or counts["left_broken"]
    failed = Counter(f"{name}: {outcome}" for name, outcome in log if outcome not in ("ok", "refused"))
    return {
        "outcome": "crash" if counts["errors"] else "wrong" if wrong else "ok",
        "detail": ", ".join(f"{what} x{count}" for what, count in failed.most_common(4)),
        "tracebacks": dict(list(stage.tracebacks.items())[:5]),
        **counts,
    }
