"""The random generators that threads share: how to read each, and how to pause beside it."""

from __future__ import annotations

import functools
import pickle
import random
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ...guard.services.draws import as_bytes, state_of
from ...results.stacks import cpu_seconds
from .call_sites import own_line
from .threads import POLL_SECONDS, Party, about_other, other_threads

# The longest pause, and the most that one line of the job is paused in all, in seconds.
PAUSES = {"seeded": (3, 9), "saved": (1, 4), "restored": (1, 4)}
# After only a draw or two, other threads may draw just as much during a checkpoint's recompute, which then
# comes out right by chance. So the pause after a save lets this many states go by.
STATES_TO_SEE = 20
JUST_SEEDED = 624  # the position that a Mersenne Twister has until its first draw


class Shared:
    """One generator. read() returns its state, and whether anything has been drawn since its seed."""

    def __init__(self, name: str, read: Callable[[], tuple[object, bool]]) -> None:
        self.name, self._read = name, read
        self.is_drawn_from = False
        self.unproven: list[Callable[[], object]] = []  # reports of clashes, which need a draw to matter
        self._visitors: dict[str, list[threading.Thread]] = {}  # has an entry while a thread is paused
        self._paused_for: dict[object, float] = defaultdict(float)

    def look(self) -> object:
        """Return the state. If it shows a draw, make the reports that were waiting for one."""
        state, has_draws = self._read()
        self.is_drawn_from |= has_draws
        if self.is_drawn_from:
            reports, self.unproven = self.unproven, []
            for report in reports:
                report()
        return state

    def pause(self, verb: str) -> Party:
        """Sleep after this thread's `verb`, and return the other thread that used the generator meanwhile."""
        who_ran, visitors, states = note_who_runs(), list[threading.Thread](), {self.look()}
        if verb == "seeded" and self._read()[1]:  # another thread has drawn already
            return {"other": None}
        # One thread is paused at a time. Another that writes meanwhile has met it, and goes on.
        if (theirs := self._visitors.setdefault("paused", visitors)) is not visitors:
            if verb != "saved":
                theirs.append(threading.current_thread())
            return {}
        place, (longest, in_all), start = (own_line(), verb), PAUSES[verb], time.monotonic()
        end = start + min(longest, in_all - self._paused_for[place])
        enough = STATES_TO_SEE if verb == "saved" else 2
        try:
            while time.monotonic() < end and len(states) < enough and not visitors and other_threads(True):
                time.sleep(POLL_SECONDS)
                states.add(self.look())
        finally:
            self._paused_for[place] += time.monotonic() - start
            self._visitors.clear()
        if visitors:
            return about_other(visitors[0])
        return who_ran() if len(states) > 1 else {}


def note_who_runs() -> Callable[[], Party]:
    """Return a function that names the other thread that has run since now, if only one has.

    A draw leaves no sign of who made it, so with more than one we name none.
    """
    before = {thread: cpu_seconds(thread) for thread in other_threads()}

    def only_one() -> Party:
        ran = [t for t in {*before, *other_threads()} if before.get(t, -1) != cpu_seconds(t)]
        return about_other(ran[0]) if len(ran) == 1 else {"other": None}

    return only_one


@functools.cache
def of_torch(generator: Any) -> Shared:
    """Return the one Shared for torch's default `generator` of some device."""

    def read() -> tuple[bytes, bool]:
        state = state_of(generator)
        unused = torch.Generator(generator.device).manual_seed(generator.initial_seed())
        return state, state != as_bytes(unused.get_state())

    return Shared("cpu" if generator is torch.default_generator else "cuda", read)


def torchs_in_use() -> list[Any]:
    """Return torch's shared generators: the CPU's, and that of this thread's GPU. No GPU has run this."""
    if torch.cuda.is_initialized():
        return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [torch.default_generator]


def _read_python() -> tuple[object, bool]:
    state = super(random.Random, random._inst).getstate()
    return state, state[-1] != JUST_SEEDED


def _read_numpy() -> tuple[object, bool]:
    state = sys.modules["numpy.random"].mtrand._rand.get_state(legacy=False)["state"]
    return pickle.dumps(state), state.get("pos") != JUST_SEEDED


PYTHON, NUMPY = Shared("python", _read_python), Shared("numpy", _read_numpy)
