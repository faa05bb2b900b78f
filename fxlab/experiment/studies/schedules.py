"""Run random schedules, each in a fork of this process, and shrink those that break a rule."""

from __future__ import annotations

import collections
import contextlib
import faulthandler
import gc
import json
import os
import random
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from ... import guard
from ...errors import require_choice
from ...results.outcomes import summary
from ..harness.child import set_up
from ..schedules import PRELUDE, race_free, steps
from ..schedules.generate import BACKENDS, Place, Places, Schedule, as_lines, draw_schedule

COMPILED_PRELUDE = compile(PRELUDE.read_bytes(), PRELUDE.name, "exec", dont_inherit=True)
HANG_SECONDS = 45
MOST_ENTRIES = 4


def perform(
    remedy: str = "guard",
    first_seed: int = 0,
    schedules: int = 100,
    skip: Sequence[str] = (),
    stop_after: int = 0,
    shrink: int = 1,
) -> dict[str, Any]:
    """Run random schedules, and list those that break a rule.

    Args:
        remedy: "none" or "guard".
        first_seed, schedules: the seeds to run.
        skip: patches to leave out of the guard.
        stop_after: end the search at this many failures. By default it goes on.
        shrink: how many failures of each rule to shrink.
    """
    require_choice("remedy", remedy, ("none", "guard"))
    _prepare_to_fork()
    places = _survey()
    drawn = {seed: draw_schedule(seed, places) for seed in range(first_seed, first_seed + schedules)}
    on_plain_torch = {}
    if remedy == "guard":
        on_plain_torch = {seed: _run(each) for seed, each in drawn.items() if not each.overlaps}
        guard.install(skip=skip, strict=True)
    gc.freeze()
    failed: list[dict[str, Any]] = []
    count = pauses = 0
    for seed, schedule in drawn.items():
        found, count = _run(schedule), count + 1
        pauses += len(found["pauses"])
        if not found["rule"] and on_plain_torch.get(seed, found)["seen"] != found["seen"]:
            found.update(rule=6, detail="the numbers or the graphs differ from plain torch's")
        if rule := found["rule"]:
            is_shrunk = rule != 6 and sum(each["rule"] == rule for each in failed) < shrink
            if is_shrunk:
                schedule, found = _shrunk(schedule, found)
            failed.append({"seed": seed, "rule": rule, "detail": found["detail"], "shrunk": is_shrunk})
            if is_shrunk or remedy == "guard":  # plain torch fails too often to keep them all
                failed[-1].update(lines=as_lines(schedule), traceback=found.get("traceback", ""))
        if len(failed) == stop_after > 0:
            break
    return {**_tally(count, failed), "pauses": pauses, "races": True, "skipped": list(skip)}


def without_races(first_seed: int = 0, schedules: int = 100, own_rng: bool = False) -> dict[str, Any]:
    """Run programs whose threads take turns, plain and then guarded, and list those that differ.

    Args:
        first_seed, schedules: the seeds to run.
        own_rng: the guard's option. It changes seeded numbers on purpose, so it serves as the control.
    """
    _prepare_to_fork()
    program = race_free.Program(random.Random(0), is_alone=True, gpu=None)
    for backend in BACKENDS:  # so that no fork has to import what these steps need
        program.backend = backend
        for step in race_free.STEPS:
            with contextlib.suppress(Exception):
                getattr(program, step)()
        torch._dynamo.reset()
    gc.freeze()

    def run(seed: int) -> dict[str, Any]:
        return _in_a_fork(lambda: {"rule": 0, "seen": race_free.run(seed)})

    on_plain_torch = {seed: run(seed) for seed in range(first_seed, first_seed + schedules)}
    guard.install(strict=True, own_rng=own_rng)
    gc.freeze()
    failed = []
    for seed, plain in on_plain_torch.items():
        guarded = run(seed)
        # As text, so that a NaN equals itself.
        pairs = zip(map(str, plain["seen"]), map(str, guarded["seen"]), strict=False)
        differences = [f"plain: {first}; guarded: {second}" for first, second in pairs if first != second]
        if plain["rule"] or guarded["rule"]:
            failed.append({"seed": seed, **(plain if plain["rule"] else guarded)})
        elif differences:
            failed.append({"seed": seed, "rule": 6, "detail": differences[0]})
    taken = collections.Counter(step for plain in on_plain_torch.values() for step, *_ in plain["seen"])
    return {**_tally(schedules, failed), "races": False, "remedy": "guard", "steps_taken": dict(taken)}


def _prepare_to_fork() -> None:
    set_up(keep_device_guard=False)
    # Autograd counts the devices once. After a compile it would find torch's stand-in GPU, start threads for
    # it, and then refuse to run in a fork.
    torch.ones((), requires_grad=True).backward()
    torch.set_num_threads(1)  # a fork cannot use its parent's pool


def _tally(count: int, failed: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "outcome": "wrong" if failed else "ok",
        "detail": f"{len(failed)} of {count} schedules broke a rule",
        "schedules": count,
        "failures": len(failed),
        "failed": failed,
    }


def _survey() -> Places:
    """Run each step on plain torch, and list the functions that it enters, by the part of torch they are in.

    A pause first draws a part, so that a short one, such as FX's trace, is not lost among dynamo's functions.
    """
    places = {}
    for backend in BACKENDS:
        for step in dict.fromkeys(steps.ALL):
            _entered_by(step, backend, listening=False)  # the first run imports and fills caches
            places[backend, step] = _entered_by(step, backend, listening=True)
    torch._dynamo.reset()
    return places


def _entered_by(step: str, backend: str, listening: bool) -> list[list[Place]]:
    torch._dynamo.reset()
    names = _run_prelude()
    for name in ("net", "function", "block"):
        names[f"fast_{name}"] = names["compiled"](names[name], backend)
    parts: dict[str, list[Place]] = collections.defaultdict(list)
    entries: collections.Counter[str] = collections.Counter()

    def listen(frame: Any, event: str, _: object) -> None:
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
        entries[name] += 1
        if (
            module.startswith(("torch", "schedule"))
            and "<" not in name[-12:]
            and entries[name] <= MOST_ENTRIES
        ):
            parts[".".join(module.split(".")[:2])].append((name, entries[name]))

    torch._dynamo.eval_frame.skip_code(listen.__code__)
    sys.settrace(listen if listening else None)
    try:
        eval(step.format(seed=1), names)
    finally:
        sys.settrace(None)
    # A part with many functions is listed several times over, though less than in proportion.
    return [part for _, part in sorted(parts.items()) for _ in range(round(len(part) ** 0.5))]


def _run_prelude() -> dict[str, Any]:
    # Dynamo imports a function's module by its name, and remembers it, so there is only ever one.
    module = sys.modules.setdefault("schedule", ModuleType("schedule"))
    exec(COMPILED_PRELUDE, vars(module))
    return vars(module)


def _run(schedule: Schedule) -> dict[str, Any]:
    """Return the rule that the `schedule` broke, or 0, with what it saw."""
    return _in_a_fork(lambda: _judge(schedule))


def _in_a_fork(judge: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    with tempfile.TemporaryFile("w+") as answer, tempfile.TemporaryFile("w+") as stacks:
        if not (child := os.fork()):
            try:
                torch.set_num_threads(1)  # rebuilds the pool after the fork, before threads can race to do it
                faulthandler.enable(stacks)
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=stacks)
                json.dump(judge(), answer)
                answer.flush()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        answer.seek(0)
        stacks.seek(0)
        died = {"rule": 1, "detail": "it hung, or the process died", "traceback": stacks.read()}
        return {"pauses": [], "seen": [], **json.loads(answer.read() or json.dumps(died))}


def _judge(schedule: Schedule) -> dict[str, Any]:
    gc.disable()  # a collection would run finalizers at a moment that the seed does not choose
    names, verdict = _run_prelude(), {}
    try:
        exec(as_lines(schedule), names)
    except Exception as error:
        rule = re.match(r"rule (\d)", str(error))
        verdict = {"rule": int(rule[1]) if rule else 1, "detail": summary(error)}
        verdict["traceback"] = traceback.format_exc()
    return {"rule": 0, "pauses": names["pauses"], "seen": [names["seen"], names["draws"]], **verdict}


def _shrunk(schedule: Schedule, found: dict[str, Any]) -> tuple[Schedule, dict[str, Any]]:
    """Drop steps and pauses one at a time, for as long as the schedule fails in the same way."""
    moves = schedule.moves
    for index, move in enumerate(moves):
        replacements = [(), (move._replace(pause=None),)] if move.pause else [()] if move.step else []
        for replacement in replacements:
            smaller = schedule._replace(moves=(*moves[:index], *replacement, *moves[index + 1 :]))
            if (again := _run(smaller)).get("detail") == found["detail"]:
                return _shrunk(smaller, again)
    return schedule, found
