"""For `fxlab check`: detect a thread that seeds the shared generator while another is drawing from it."""

import threading
import time
from collections import Counter
from typing import Any

import torch

from ...results.stacks import cpu_seconds
from . import hooks
from .draws import generators, state_of
from .holds import HOLD_SECONDS, POLL_SECONDS
from .watcher import Watcher, other_threads, own_line

PAUSES_FOR_EACH_LINE = 3


def listen(watcher: Watcher) -> None:
    pausing, pauses = threading.Lock(), Counter[object]()

    def states() -> dict[str, object]:
        return {name: read() for name, read in generators().items() if name != "python"}

    def pause_after_seeding(seed: int) -> None:
        """This thread sleeps, so if the generator moves, another thread has used it."""
        # Another thread may have drawn already, so a fresh generator says what the seed's state was.
        before = states() | {"cpu": state_of(torch.Generator().manual_seed(seed))}
        end = time.monotonic() + HOLD_SECONDS
        cpu = {thread: cpu_seconds(thread) or 0 for thread in other_threads()}
        while time.monotonic() < end and (others := other_threads(working=True)):
            time.sleep(POLL_SECONDS)
            if states() != before:
                busiest = max(others, key=lambda thread: (cpu_seconds(thread) or 0) - cpu.get(thread, 0))
                what = "seeded torch's random generator while another thread was using it"
                pauses[own_line()] = PAUSES_FOR_EACH_LINE
                return watcher.report("seed-clash", what, **watcher.about_other(busiest))

    def seed_and_pause(original: Any, seed: Any, *args: Any, **kwargs: Any) -> Any:
        generator = original(seed, *args, **kwargs)
        # With own_rng, or inside a guarded compile, it is not the shared one. One thread pauses at a time.
        if generator is torch.default_generator and not watcher.mine() and pausing.acquire(blocking=False):
            try:
                if other_threads(working=True) and pauses[line := own_line()] < PAUSES_FOR_EACH_LINE:
                    pauses[line] += 1
                    pause_after_seeding(int(seed))
            finally:
                pausing.release()
        return generator

    hooks.wrap(torch.random, "_manual_seed_impl", seed_and_pause)
