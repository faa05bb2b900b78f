"""Each thread but the main one has its own random generator on the CPU.

Torch: all threads draw from one generator, and torch.manual_seed also seeds every GPU.
Fails: threads that set no seed take turns at one stream, in an order that changes from run to run. So a
    whole run cannot be repeated from the main thread's seed.
Change: each thread has a stream of its own. A new thread's seed comes from its starter's state, and the
    number of threads started since that was seeded. A thread seeds only its current GPU.
Assumes: one thread does not seed, save or restore on behalf of another; where one seems to, it warns. The
    CUDA part has not run on a GPU.
"""

import contextlib
import hashlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from . import generators, hand_overs, shared_gpus, streams
from .edits import Edits
from .hand_overs import is_main
from .import_hook import rewrite_later
from .rewriting import BODY, rewrite
from .waits import TimedLock
from .warning import warn_once


class _Own:
    """What a thread has of its own. It is kept on the Thread."""

    def __init__(self) -> None:
        self.claim: Any = None
        self.numbers: Iterator[int] = itertools.count()  # for the threads that this one starts
        self.starter: Any = None
        self.is_in_charge = False  # whether it has seeded, saved or restored for itself
        self.since = 0  # the time at which it, or else its starter, last did
        self.wrote_at = self.saved_at = 0


# A saved state does not say how many threads had been started, so a restore goes on with unused numbers.
_after_a_restore = itertools.count(2**32)
_clock = itertools.count(1)
_writers: list[_Own] = [
    _Own()
]  # the thread that last seeded or restored, in a list so that it can be replaced
_threads: weakref.WeakValueDictionary[int, threading.Thread] = weakref.WeakValueDictionary()  # by seed
_choosing = TimedLock("another thread's choice of a seed", seconds=5)


def apply(edits: Edits) -> None:
    generators.route_draws(edits)
    generators.register_kernels()
    shared_gpus.route_seeds(edits)
    edits.set(streams, "without_a_claim", _own_claim)
    edits.set(generators, "before_a_draw", _warn_if_left_behind)
    edits.set(shared_gpus, "only_its_own", True)
    hand_overs.listeners["giver"] = lambda way, work: _own()
    edits.on_undo(lambda: hand_overs.listeners.pop("giver", None))
    starting = {BODY: "if _guard_choose_seed and not _guard_in_dynamo(): _guard_choose_seed(self)\n..."}
    rewrite(edits, threading, "Thread.start", starting, _guard_choose_seed=_choose_seed)
    calls = {"_manual_seed_impl": "seed", "seed": "seed", "set_rng_state": "restore", "get_rng_state": "save"}
    for function, verb in calls.items():
        rewrite(edits, torch.random, function, {BODY: f"_guard_hear({verb!r})\n..."}, _guard_hear=_hear)
    rewrite(
        edits, torch.random, "fork_rng", {BODY: "with _guard_forked(enabled): ..."}, _guard_forked=_forked
    )
    loading = "torch._inductor.codecache", "CppPythonBindingsCodeCache.load_pybinding_async"
    rewrite_later(edits, *loading, {BODY: "_guard_loads(main_code)\n..."}, _guard_loads=_warn_if_drawing_past)


def _own(thread: threading.Thread | None = None) -> _Own:
    attributes = vars(thread or threading.current_thread())
    return attributes.get("_guard_own") or attributes.setdefault("_guard_own", _Own())


def _own_claim(given: streams.Claim) -> streams.Claim:
    if is_main():
        return streams.SHARED
    if not _own().claim:  # it was started before install(), or from C++
        _give_seed(threading.current_thread(), threading.main_thread(), torch.default_generator)
    return _own().claim


def _choose_seed(thread: threading.Thread) -> None:
    # Inductor starts threads only when its cache is cold, so counting those would change later seeds.
    if not generators.is_compiling():
        _give_seed(thread, threading.current_thread(), generators.current())


def _give_seed(thread: threading.Thread, starter: threading.Thread, generator: Any) -> None:
    """Take the `starter`'s next number that gives a seed which no living thread has."""
    with generators.no_modes():
        state = bytes(generator.get_state().tolist())
    with _choosing.held():
        for number in _own(starter).numbers:
            seed = int.from_bytes(hashlib.sha256(state + number.to_bytes(8)).digest()[:4])
            holder = _threads.get(seed)
            if holder is None or (holder.ident and holder not in threading.enumerate()):
                break
        _threads[seed] = thread
    own = _own(thread)
    own.claim, own.starter = streams.private_claim(torch.Generator().manual_seed(seed)), _own(starter)
    # Its seed follows from its starter's seed, but it cannot go on from a state that was restored.
    own.since = 0 if own.starter.numbers is _after_a_restore else own.starter.since


def _hear(verb: str) -> None:
    # Checkpointing and compiles put a state back within one thread, so they mean nothing to the others.
    is_torchs = verb != "seed" and generators.is_called_by("torch.", "contextlib.")
    if generators.is_compiling() or is_torchs or streams.in_backward():
        return
    generators.current()  # a thread that has no stream yet would otherwise count as new just after this
    own = _own()
    own.is_in_charge, own.since = True, next(_clock)
    if verb != "save":
        own.numbers = itertools.count() if verb == "seed" else _after_a_restore
        own.wrote_at, _writers[0] = own.since, own
    else:
        own.saved_at = own.since


@contextlib.contextmanager
def _forked(enabled: bool) -> Iterator[None]:
    """A seed inside fork_rng ends with the block, and so must its count of threads."""
    own = _own()
    before = own.numbers, own.wrote_at, own.is_in_charge
    try:
        yield
    finally:
        if enabled:
            own.numbers, own.wrote_at, own.is_in_charge = before


def _warn_if_left_behind() -> None:
    own = _own()
    giver = hand_overs.mine.job.notes.get("giver") or own.starter or own
    # A worker that seeds for itself expects nothing of the others, unless one of them then gives it work.
    times = [giver.wrote_at]
    if not own.is_in_charge or is_main():
        times += [_writers[0].wrote_at, giver.saved_at]
    if max(times) > own.since and not streams.in_backward():
        warn_once(
            "with own_rng, one thread's seed, save or restore does not reach a worker that is drawing, nor "
            "does a worker's reach any other thread. Seed, save and restore inside each worker."
        )


def _warn_if_drawing_past(cpp_source: str) -> None:
    if "aoti_torch_cpu_bernoulli_" in cpp_source:  # it calls the CPU's kernel directly, and not through ours
        warn_once(
            "with own_rng, bernoulli_ under Inductor's cpp_wrapper still draws from the shared generator, so "
            "a worker's seeds and checkpoints miss it. Compile that code without cpp_wrapper."
        )
