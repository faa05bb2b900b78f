"""Each thread but the main one has its own random generator on the CPU.

Torch: all threads draw from one generator, and torch.manual_seed also seeds every GPU.
Fails: threads that set no seed take turns at one stream, in an order that changes from run to run. So a
    whole run cannot be repeated from the main thread's seed.
Change: each thread has a stream of its own. A new thread's seed comes from its starter's state, and the
    number of threads started since that was seeded. A thread seeds only its current GPU.
Assumes: one thread does not seed, save or restore on behalf of another; where one seems to, it warns. A
    checkpointed block draws on its own thread, since a helper's generator is not restored.
"""

import hashlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch.utils import checkpoint

from ..editing.edits import Edits
from ..editing.templates import inside
from ..services import compiles, draws, hand_overs, threads
from ..services.scopes import Scope, new_list
from ..services.threads import NO_BACKWARD, backward_pass
from ..services.waits import Holding, TimedLock
from ..services.warning import warn_once


class _Own:
    """What a thread has of its own. It is kept on the Thread. Times are readings of _clock."""

    def __init__(self, generator: Any, starter: "_Own | None" = None) -> None:
        self.generator = generator
        self.numbers: Iterator[int] = itertools.count()  # for the threads that this one starts
        self.is_in_charge = False  # whether it has seeded, saved or restored for itself
        # When it, or else its starter, last did. A new thread cannot go on from a state that was restored.
        self.since: int = starter.since if starter and starter.numbers is not _after_a_restore else 0
        self.wrote_at = self.saved_at = 0


# A saved state does not say how many threads had been started, so a restore goes on with unused numbers.
_after_a_restore = itertools.count(2**32)
_clock = itertools.count(1)
_main = _Own(draws.SHARED)
_last_writer = [_main]  # the thread that last seeded or restored
_threads: weakref.WeakValueDictionary[int, threading.Thread] = weakref.WeakValueDictionary()  # by seed
_choosing = TimedLock("another thread's choice of a seed", seconds=5)


def apply(edits: Edits) -> None:
    for service in (compiles, draws, hand_overs, threads):
        edits.needs(service.apply)
    edits.listen(draws.own_generator, _generator)
    edits.listen(draws.on_call, _hear)
    edits.listen(threads.on_start, _thread_starts)
    hand_overs.listeners["giver"] = lambda work: _own()
    edits.on_undo(lambda: hand_overs.stop_listening("giver"))
    draws.register_kernels()

    seeding = {"torch.cuda.manual_seed_all": "... if _guard.own_rng.is_main() else torch.cuda.manual_seed"}
    for function in ("_manual_seed_impl", "seed"):
        edits.rewrite(torch.random, function, seeding)
    calling = inside("own_rng.Backward(t_outputs)", "_backward", unless_in_dynamo=True)
    edits.rewrite(torch.autograd.graph, "_engine_run_backward", calling)
    edits.rewrite(torch.random, "fork_rng", inside("own_rng.Fork(enabled)", "_fork"))
    saving = {"torch.get_rng_state(": "_guard.own_rng.Fork(True).run(lambda: ...)"}
    edits.rewrite(checkpoint, draws.NON_REENTRANT, saving)
    loading = "_guard.own_rng.warn_if_drawing_past(main_code)\n..."
    edits.rewrite("torch._inductor.codecache", "CppPythonBindingsCodeCache.load_pybinding_async", loading)


def _own() -> _Own:
    """In a backward pass that of its caller, even on autograd's device thread."""
    for backward in Backward.under_way.copy() if backward_pass() != NO_BACKWARD else ():
        if backward.number == backward_pass():
            return backward.own
    thread = threading.current_thread()
    if "_guard_own" not in vars(thread):  # this comes first, since a worker that forks becomes a main thread
        if thread is threading.main_thread():
            return _main
        Holding(_choosing).run(_give_seed, thread, _main)  # it was started before install(), or from C++
    return vars(thread)["_guard_own"]


def is_main() -> bool:
    return _own() is _main


def _generator(is_draw: bool) -> Any:
    own = _own()
    if is_draw:
        _warn_if_left_behind(own)
    return own.generator


def _thread_starts(thread: threading.Thread) -> None:
    # Inductor starts threads only when its cache is cold, so counting those would change later seeds.
    if not compiles.Compile.mine():
        Holding(_choosing).run(_give_seed, thread, _own())


def _give_seed(thread: threading.Thread, starter: _Own) -> None:
    """Take the `starter`'s next number that gives a seed which no living thread has."""
    state = draws.as_bytes(starter.generator.get_state())
    for number in starter.numbers:
        seed = int.from_bytes(hashlib.sha256(state + number.to_bytes(8)).digest()[:4])
        holder = _threads.get(seed)
        if holder is None or (holder.ident and holder not in threading.enumerate()):
            break
    _threads[seed] = thread
    vars(thread)["_guard_own"] = _Own(torch.Generator().manual_seed(seed), starter)


class Backward(Scope):
    """A backward pass from these `outputs`. Its number is known only once it has started."""

    under_way = new_list()

    def __init__(self, outputs: Any) -> None:
        self.own = _own()
        self.number = NO_BACKWARD
        self.hooks: list[Any] = []
        self.roots = [root for output in outputs if (root := getattr(output, "grad_fn", None))]

    def begin(self) -> None:
        super().begin()
        if not compiled_autograd.compiled_autograd_enabled:  # it would trace the hook
            self.hooks = [root.register_prehook(self._has_started) for root in self.roots]

    def _has_started(self, gradients: object) -> None:
        self.number = backward_pass()

    def end(self) -> None:
        for hook in self.hooks:
            hook.remove()
        super().end()


class Fork(Scope):
    """A seed, save or restore inside fork_rng ends with the block, and means nothing to other threads."""

    under_way = new_list()

    def __init__(self, enabled: bool) -> None:
        self.own = _own()
        self.before = vars(self.own).copy() if enabled else {}

    def end(self) -> None:
        vars(self.own).update(self.before)
        super().end()


def _hear(verb: str, value: object) -> None:
    # A checkpoint's own save and restore mean nothing to other threads.
    if (verb == "save" and draws.in_function_forward()) or backward_pass() != NO_BACKWARD:
        return
    own = _own()
    own.is_in_charge = True
    own.since = next(_clock)
    if verb != "save":
        own.numbers = itertools.count() if verb == "seed" else _after_a_restore
        own.wrote_at = own.since
        _last_writer[0] = own
    elif not Fork.mine():
        own.saved_at = own.since


def _warn_if_left_behind(own: _Own) -> None:
    giver = hand_overs.mine.context.get("giver", _main)
    # A worker that seeds for itself expects nothing of the others, unless one of them then gives it work.
    latest = giver.wrote_at
    if not own.is_in_charge or own is _main:
        latest = max(latest, _last_writer[0].wrote_at, giver.saved_at)
    if latest > own.since and backward_pass() == NO_BACKWARD:
        warn_once(
            "with own_rng, one thread's seed, save or restore does not reach a worker that is drawing, nor "
            "does a worker's reach any other thread. Seed, save and restore inside each worker."
        )


def warn_if_drawing_past(cpp_source: str) -> None:
    if "aoti_torch_cpu_bernoulli_" in cpp_source:  # it calls the CPU's kernel directly, and not through ours
        warn_once(
            "with own_rng, bernoulli_ under Inductor's cpp_wrapper still draws from the shared generator, so "
            "a worker's seeds and checkpoints miss it. Compile that code without cpp_wrapper."
        )
