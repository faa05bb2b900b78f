"""Draw a schedule from a seed, and write it as the lines of a script."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import steps
from .steps import Change

Place = tuple[str, int]  # a function's qualified name, and which entry into it
Places = Mapping[tuple[str, str], Sequence[Sequence[Place]]]  # by backend and step, then by part of torch
BACKENDS = ("eager", "aot_eager")
WITHOUT_OVERLAP = 0.08


class Move(NamedTuple):
    """A thread begins a step, or, with no step, goes on from its pause."""

    thread: str
    step: str = ""
    pause: Place | None = None
    sets: tuple[Change, str] | None = None


class Schedule(NamedTuple):
    backend: str
    moves: tuple[Move, ...]

    @property
    def overlaps(self) -> bool:
        return any(move.pause for move in self.moves)


def draw_schedule(seed: int, places: Places) -> Schedule:
    """Return the schedule of this `seed`. `places` says where each step can pause, on this release."""
    rng = random.Random(seed)
    backend, threads = rng.choices(BACKENDS, (2, 1))[0], "abc"[: rng.choice((2, 2, 3))]
    may_pause = rng.random() > WITHOUT_OVERLAP
    long_steps, short_steps, changes = _repertoire(rng)
    # One thread makes all the changes to a value, so that "the last" has a meaning.
    owners = {change: rng.choice(threads) for change in changes}
    moves: list[Move] = []
    paused: list[str] = []
    for number in range(rng.randint(3, 6)):
        if len(paused) == len(threads) or (paused and not moves[-1].pause and rng.random() < 0.4):
            moves.append(Move(paused.pop(rng.randrange(len(paused)))))
        thread = rng.choice([thread for thread in threads if thread not in paused])
        mine = [change for change in changes if owners[change] == thread]
        if mine and rng.random() < (0.6 if paused else 0.15):
            change = rng.choice(mine)
            value = rng.choice(change.values[1:] * 2 + change.values[:1])
            moves.append(Move(thread, change.write.format(value), sets=(change, value)))
            continue
        step = rng.choice(long_steps + short_steps if paused else long_steps * 3 + short_steps)
        parts, text = places[backend, step], step.format(seed=number + 1)
        if may_pause and parts and rng.random() < (0.25 if paused else 0.85):
            paused.append(thread)
            moves.append(Move(thread, text, rng.choice(rng.choice(parts))))
        else:
            wrapper = rng.choice(steps.HAND_OVERS) if rng.random() < 0.15 else "{step}"
            moves.append(Move(thread, wrapper.format(step=text)))
    rng.shuffle(paused)
    return Schedule(backend, (*moves, *map(Move, paused)))


def _repertoire(rng: random.Random) -> tuple[list[str], list[str], list[Change]]:
    """Each schedule draws on a few kinds of step, so that steps which can clash often meet."""
    kinds = [steps.CALLS, steps.CALLS, steps.EAGER_CHECKPOINTS, steps.COMPILED_CHECKPOINTS, steps.TRACES]
    long_steps = [step for kind in rng.sample(kinds, rng.randint(1, 2)) for step in rng.sample(kind, 2)]
    others = [*steps.DRAWS, *steps.DRAWS, steps.RESTORE, *steps.ERRORS, *steps.LOOKS]
    # Left out: a change between a checkpoint's passes to what its block reads. A graph reads the settings.
    is_replayed = any(step in steps.COMPILED_CHECKPOINTS for step in long_steps)
    changes = steps.ATTRIBUTES + (() if is_replayed else steps.SETTINGS)
    short_steps, chosen = rng.sample(others, 3), rng.sample(changes, rng.randint(1, 3))
    # Left out: the open case submodule_replaced_in_trace.
    if steps.SYMBOLIC_TRACE in long_steps and steps.NEW_SUBMODULE in chosen:
        chosen.remove(steps.NEW_SUBMODULE)
    return long_steps, short_steps, chosen


def as_lines(schedule: Schedule) -> str:
    """Return the part of the `schedule`'s script that follows prelude.py."""
    text = " ".join(move.step for move in schedule.moves)
    used = [name for name in ("net", "function", "block") if f"fast_{name}" in text]
    lines = [f"fast_{name} = compiled({name}, {schedule.backend!r})" for name in used]
    paused = set()
    for thread, step, pause, _ in schedule.moves:
        if pause:
            paused.add(thread)
            place = f"pause_in={pause[0]!r}, entry={pause[1]}"
            lines.append(f"paused_{thread} = start({thread}, lambda: {step}, {place})")
        elif step:
            lines.append(f"start({thread}, lambda: {step})")
        elif thread in paused:  # shrinking may have removed the pause
            paused.remove(thread)
            lines.append(f"resume(paused_{thread})")
    lines.append("finish(may_repeat=True)" if any(word in text for word in steps.REWINDING) else "finish()")
    last_set = dict(move.sets for move in schedule.moves if move.sets)
    lines += [f"expect({change.read}, {value})" for change, value in last_set.items()]
    return "\n".join(lines) + "\n"
