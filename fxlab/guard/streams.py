"""Who has the shared CPU generator, and who has had to move to a private copy.

A worker's seed, a worker's fork_rng and a recompute each make a Claim. A claim borrows the generator that its
thread was using, so that a program with no race runs as on plain torch. Claims on one generator form a stack,
and the top one's state is in the generator. When a thread comes that must not share the top claim's numbers,
that claim moves to a copy, and the generator gets back the state that it had before.
"""

import contextlib
import contextvars
import ctypes
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import compiled_autograd

from .hand_overs import is_main, mine


class Stream:
    """A generator, and the stack of claims on it."""

    def __init__(self, generator: Any, claims: list["Claim"]) -> None:
        self.generator, self.claims = generator, claims
        # Like torch's own lock on a generator, this is held for one operator, and never around user code.
        self.lock = threading.RLock()
        for claim in claims:
            claim.stream = self


class Claim:
    """One job's use of a stream. A block is undone when it ends. A seed lasts until the main thread seeds."""

    stream: Stream
    before: Any  # a copy of the generator, as it was when this claim borrowed it
    main_seeds = 0  # how often the main thread has seeded

    def __init__(self, outer: Any = None, is_block: bool = False) -> None:
        self.outer, self.is_block = outer, is_block
        self.job: Any = outer and mine.job
        self.thread = threading.get_ident()
        self.backward_pass = torch._C._current_graph_task_id()
        self.has_ended = False
        self.made_after = Claim.main_seeds
        self.replay: list[Any] = []  # the tracks that it follows, in a recompute
        self.closed_by: int | None = None  # in a hand-written recompute: the state whose restore ends it

    def in_force(self) -> "Claim":
        """This claim, or the nearest one outside it that is not over."""
        claim = self
        while claim.outer and (
            claim.has_ended or (claim.made_after < Claim.main_seeds and not claim.is_block)
        ):
            claim = claim.outer
        return claim


def private_claim(generator: Any) -> Claim:
    """A claim that never ends, at the bottom of a new stream."""
    return Stream(generator, [Claim()]).claims[0]


SHARED = private_claim(torch.default_generator)
# anyio and asyncio run each piece of work in a context of its own, and its seed should end with it.
_latest = contextvars.ContextVar("fxlab.guard's latest claim", default=SHARED)
_callers: dict[int, Claim] = {}  # by the number of a backward pass: the claim of the thread that waits for it


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def fingerprint(state: Any) -> int:
    with torch._C.DisableTorchFunction():
        return hash(ctypes.string_at(state.data_ptr(), state.numel()))


def without_a_claim(given: Claim) -> Claim:
    """What a job uses if it has no claim of its own. The own_rng option replaces this function."""
    return SHARED if given is SHARED or is_main() else given


def my_claim() -> Claim:
    """The claim that this thread draws under."""
    job, own = mine.job, _latest.get()
    if own is SHARED and not (job.notes or _callers):  # a short cut, since every draw comes this way
        return without_a_claim(SHARED)
    own = own.in_force()
    if own.closed_by is not None and own.job is job and not in_backward():  # its backward pass raised
        end(own)
        return my_claim()
    given = job.notes.get("claim", SHARED).in_force()
    if own.job is job and (own.is_block or not given.replay):
        return own
    if job.is_foreign and (callers := _callers.get(torch._C._current_graph_task_id())):
        return callers.in_force()  # autograd's device thread works for its caller
    return given if given.replay else without_a_claim(given)


@contextlib.contextmanager
def backward_from(outputs: Any) -> Iterator[None]:
    """Let the device thread of the backward pass from these `outputs` find this thread's claim."""

    def note_the_caller(gradients: object) -> None:
        _callers[number := torch._C._current_graph_task_id()] = claim
        stack.callback(_callers.pop, number, None)

    claim = my_claim()
    with contextlib.ExitStack() as stack:
        if claim is not SHARED and not compiled_autograd.compiled_autograd_enabled:  # it would trace the hook
            for output in outputs:
                if root := getattr(output, "grad_fn", None):
                    stack.enter_context(root.register_prehook(note_the_caller))
        yield


class held:
    """Lock this thread's stream, move aside the claims that it must not disturb, and give its own claim."""

    def __init__(self, to_seed: bool = False, claim: Claim | None = None) -> None:
        self.to_seed, self.claim = to_seed, claim

    def __enter__(self) -> Claim:
        while True:
            claim = self.claim.in_force() if self.claim else my_claim()
            stream = claim.stream
            self.lock = stream.lock
            try:
                self.lock.acquire()
                if claim.stream is stream and not claim.has_ended:  # either may change during the wait
                    if stream.claims[-1] is not claim:
                        _make_room(claim, self.to_seed)
                    return claim
            except BaseException:  # Ctrl-C, before or after the lock was ours
                with contextlib.suppress(RuntimeError):
                    self.lock.release()
                raise
            self.lock.release()

    def __exit__(self, *_: object) -> None:
        self.lock.release()


def _make_room(claim: Claim, to_seed: bool) -> None:
    stream = claim.stream
    for place in range(stream.claims.index(claim) + 1, len(stream.claims)):
        other = stream.claims[place]
        if other.thread == threading.get_ident() and other.job is mine.job:  # one thread is never a race
            continue
        # As in plain torch, a job follows another's seed if it has set none, or if that job is done.
        if other.is_block or to_seed or (claim.job is mine.job and other.job.is_running):
            Stream(stream.generator.clone_state(), stream.claims[place:])
            del stream.claims[place:]
            stream.generator.set_state(other.before.get_state())
            return


def _borrow(claim: Claim, stream: Stream) -> Claim:
    claim.stream, claim.before = stream, stream.generator.clone_state()
    stream.claims.append(claim)
    _latest.set(claim)
    return claim


def begin_block(outer: Claim) -> Claim:
    """Open a block on the stream of the `outer` claim, which the caller holds."""
    block = Claim(outer, is_block=True)
    if outer.job is mine.job:
        block.replay = outer.replay
    return _borrow(block, outer.stream)


def end(block: Claim, undo: bool = False) -> None:
    """End a `block`, and what began inside it. One that has moved to a copy has nothing left to undo."""
    with held(claim=block):
        stream = block.stream
        if not block.has_ended:
            place = stream.claims.index(block)
            for claim in stream.claims[place:]:
                claim.has_ended = True
            del stream.claims[place:]
        if undo:
            stream.generator.set_state(block.before.get_state())


@contextlib.contextmanager
def seeding() -> Iterator[Claim]:
    """Hold the claim in whose generator this thread's seed, or restored state, is to be written."""
    claim, job = my_claim(), mine.job
    if claim.replay or (claim.is_block and claim.job is job):
        with held(claim=claim):
            yield claim
        return
    if is_main():
        Claim.main_seeds += 1
        with held(to_seed=True) as claim:
            yield claim
        return
    outer = claim
    while outer.outer and (outer.job is job or not outer.job.is_running):
        outer = outer.outer.in_force()
    # A second seed borrows again, since it is also meant for threads that have set none.
    with held(to_seed=True, claim=outer) as outer:
        top = outer.stream.claims[-1]
        if top.job is job:
            claim = top
        elif claim.job is not job:
            claim = Claim(outer)
        if claim is not top:
            _borrow(claim, outer.stream)
        claim.made_after = Claim.main_seeds
        _latest.set(claim)
        yield claim


def _before_fork() -> None:
    """A child would wait for ever for the lock of a generator that another thread was drawing from."""
    with held() as claim:
        mine.job.forked_from = claim.stream.generator.get_state()
    SHARED.stream.lock.acquire()


def _in_child() -> None:
    Claim.main_seeds += 1
    Stream(torch.default_generator, [SHARED]).generator.set_state(mine.job.forked_from)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: SHARED.stream.lock.release(), after_in_child=_in_child
    )
