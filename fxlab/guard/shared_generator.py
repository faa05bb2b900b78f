"""Checkpoints replay their own random numbers, and workers that each set a seed keep their own streams.

Torch: all threads draw from one CPU generator. A checkpoint saves its state, and restores it to recompute.
Fails: another thread draws during the forward pass or the recompute. Dropout is replayed with the wrong mask,
    so the gradients are silently wrong, and that thread's draws repeat. One worker's seed reseeds the rest.
Change: three rules, which do nothing until a second thread uses the generator.
    1. A state that is restored in a backward pass gives the numbers that followed its save (replays.py).
    2. A recompute, or a worker's fork_rng, moves to a private copy when another thread comes (streams.py).
    3. So does a worker that has seeded, when another worker seeds, until the main thread does (streams.py).
    A replay that cannot be right raises. GPUs are in shared_gpus.py.
Assumes: threads work for each other in the ways that hand_overs.py lists. Where a seed could be meant for
    another thread, it is, as in plain torch.
"""

import _thread
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from . import generators, hand_overs, replays, shared_gpus, streams
from .edits import Edits
from .hand_overs import is_main, mine
from .rewriting import BODY, rewrite
from .streams import Claim, fingerprint, held, in_backward

# A program with one thread pays only for this test. Python does not count autograd's device thread.
BESIDE_THREADS = "(_guard_kernels or _guard_thread_count())"


def apply(edits: Edits) -> None:
    generators.route_draws(edits)
    shared_gpus.apply(edits)
    hooks: dict[str, Any] = {
        "_guard_thread_count": _thread._count,
        "_guard_wake": _wake,
        "_guard_save": _save,
        "_guard_writing": _writing,
        "_guard_fork": _fork,
        "_guard_alone": generators.alone,
    }
    saving = (
        f"if {BESIDE_THREADS} and _guard_wake(): return _guard_save()\n_guard_alone.has_saved = True\n..."
    )
    rewrite(edits, torch.random, "get_rng_state", {BODY: saving}, **hooks)
    restoring = f"if {BESIDE_THREADS}:\n with _guard_writing(new_state): ...\nelse: ..."
    rewrite(edits, torch.random, "set_rng_state", {BODY: restoring})
    seeding = f"if {BESIDE_THREADS} or not _guard_is_main():\n with _guard_writing(None): ...\nelse: ..."
    for function in ("_manual_seed_impl", "seed"):
        rewrite(edits, torch.random, function, {BODY: seeding})
    forking = {
        "cpu_rng_state = torch.get_rng_state()": (
            f"_guard_end = {BESIDE_THREADS} and _guard_fork()\n"
            "if not _guard_end: ...; _guard_alone.forked = cpu_rng_state"
        ),
        "torch.set_rng_state(": "_guard_end() if _guard_end else (_guard_alone.unfork(), ...)",
    }
    rewrite(edits, torch.random, "fork_rng", forking)
    starting = {BODY: "if _guard_alone.has_saved and not _guard_in_dynamo(): _guard_first_thread()\n..."}
    hooks = {"_guard_alone": generators.alone, "_guard_first_thread": _first_thread_starts}
    rewrite(edits, threading, "Thread.start", starting, **hooks)
    edits.set(generators, "when_registered", _listen)
    if generators.libraries:
        _listen()


def _listen() -> None:
    hand_overs.listeners.update(claim=_claim_for_a_helper, tracks=replays.for_a_helper)


def _claim_for_a_helper(way: object, work: object) -> Claim | None:
    claim = streams.my_claim()
    return claim if claim.outer else None


def _first_thread_starts() -> None:
    """A state was saved while there was one thread, and a recompute may yet restore it."""
    if not generators.is_compiling():
        generators.alone.has_saved = False
        generators.register_kernels()
        with held() as claim, generators.no_modes():
            replays.mark_earlier_saves(claim)
            if in_backward() and (forked := generators.alone.forked) is not None:  # in a recompute
                block = streams.begin_block(claim)
                replays.begin(block, fingerprint(block.before.get_state()), None)
                block.before.set_state(forked)
                block.closed_by = fingerprint(forked)


def _caught_up(claim: Claim) -> Any:
    """The claim's generator, ready for its state to be saved."""
    if tracks := replays.my_tracks(claim):
        replays.catch_up(tracks, claim.stream.generator)
    return claim.stream.generator


def _wake() -> bool:
    """Register the kernels if there is another thread. Return whether this call needs the guard."""
    if not (generators.libraries or generators.is_compiling()) and generators.has_company():
        generators.register_kernels()
    return bool(generators.libraries) and not generators.is_compiling()


def _save() -> Any:
    with held() as claim, generators.no_modes():
        state = _caught_up(claim).get_state()
        replays.mark(claim, state)
        return state


def _fork() -> Any:
    """Open a block for fork_rng, and return what ends it. The main thread's fork_rng is meant for all."""
    if (is_main() and not in_backward()) or not _wake():
        return None
    with held() as claim:
        _caught_up(claim)
        return functools.partial(_end_fork, streams.begin_block(claim))


def _end_fork(block: Claim) -> None:
    streams.end(block, undo=True)
    with held() as claim:
        replays.moved(replays.my_tracks(claim), block.before, is_seed=True)


@contextlib.contextmanager
def _writing(restored: Any) -> Iterator[None]:
    """Around a seed, or the restore of a state."""
    # This mode is off in an autograd.Function's forward, whose backward may set the same seed again.
    may_be_replayed = restored is not None or not torch._C._is_fwd_grad_enabled()
    # Any other seed on the main thread is no reason to register the kernels, which slow every draw.
    if (is_main() and not may_be_replayed and not generators.libraries) or not _wake():
        yield
    elif in_backward():
        with _writing_in_backward(restored):
            yield
    else:
        with streams.seeding() as claim:
            yield
            with generators.no_modes():
                if restored is not None:
                    replays.supersede(restored)
                if may_be_replayed:
                    _seeded(claim)
                elif replays.my_tracks(claim):
                    _seeded(claim).left = 0  # a backward pass that sets the same seed is no replay of this


def _seeded(claim: Claim) -> replays.Track:
    replays.moved(replays.my_tracks(claim), claim.stream.generator, is_seed=True)
    return replays.mark(claim)


@contextlib.contextmanager
def _writing_in_backward(restored: Any) -> Iterator[None]:
    """This begins a recompute, is part of one, or ends a hand-written one."""
    with held() as claim:
        is_open = claim.job is mine.job and claim.backward_pass == torch._C._current_graph_task_id()
        if not is_open:  # there is no fork_rng, so the block ends when the state just saved is put back
            tracks = replays.my_tracks(claim)
            claim = streams.begin_block(claim)
            claim.closed_by = tracks[0].left if tracks else 0
            torch.autograd.Variable._execution_engine.queue_callback(functools.partial(streams.end, claim))
        yield
        with generators.no_modes():
            left = fingerprint(claim.stream.generator.get_state())
            if is_open and replays.repeats_a_seed(claim, left):
                _seeded(claim)
            elif is_open and left == claim.closed_by:
                streams.end(claim, undo=True)
            else:
                replays.begin(claim, left, restored)
