"""Each thread but the main one has its own random generator on the CPU.

Torch: all threads draw from one generator, and torch.manual_seed also seeds every GPU.
Fails: one thread's seed or draw lands in the middle of another's stream. Seeded runs cannot be reproduced,
    and activation checkpointing replays dropout with the wrong mask, so the gradients are wrong.
Change: draws and torch.random's functions use the calling thread's generator. A new thread's seed comes from
    its starter's state, and the number of threads started since that was seeded. A thread seeds only its
    current GPU.
Assumes: one thread does not seed on behalf of another; where the main thread seems to, it warns. The CUDA
    part has not run on a GPU.
"""

import contextlib
import hashlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from . import generators
from .edits import Edits
from .import_hook import rewrite_later
from .rewriting import BODY, rewrite
from .waits import TimedLock
from .warning import warn_once


class _Seeding(NamedTuple):
    """How a thread's generator last got a state. It is kept on the Thread, as `_guard_seeding`."""

    numbers: Iterator[int]  # for the threads that this one starts
    follows: Any = None  # in a worker that has set no seed: the main thread's _Seeding, when it started


# A saved state does not say how many threads had been started, so a restore goes on with unused numbers.
_after_a_restore = itertools.count(2**32)
_mine = threading.local()  # `generator`
_threads: weakref.WeakValueDictionary[int, threading.Thread] = weakref.WeakValueDictionary()  # by seed
_choosing = TimedLock("another thread's choice of a seed", seconds=5)


def apply(edits: Edits) -> None:
    generators.route_draws(edits)
    generators.register_kernels()
    edits.set(generators, "outside_compiles", _own_generator)
    edits.set(generators, "before_a_draw", _warn_if_left_behind)
    starting = {BODY: "if _guard_choose_seed and not _guard_in_dynamo(): _guard_choose_seed(self)\n..."}
    hooks = {"_guard_choose_seed": _choose_seed, "_guard_in_dynamo": torch.compiler.is_dynamo_compiling}
    rewrite(edits, threading, "Thread.start", starting, **hooks)
    seeding = {"torch.cuda.manual_seed_all": "_guard_seed_cuda", BODY: "_guard_seeds()\n..."}
    for function in ("_manual_seed_impl", "seed"):
        rewrite(edits, torch.random, function, seeding, _guard_seed_cuda=_seed_cuda, _guard_seeds=_seeds)
    rewrite(edits, torch.random, "set_rng_state", {BODY: "...\n_guard_restores()"}, _guard_restores=_restores)
    rewrite(
        edits, torch.random, "fork_rng", {BODY: "with _guard_forked(enabled): ..."}, _guard_forked=_forked
    )
    loading = "torch._inductor.codecache", "CppPythonBindingsCodeCache.load_pybinding_async"
    rewrite_later(edits, *loading, {BODY: "_guard_loads(main_code)\n..."}, _guard_loads=_warn_if_drawing_past)


def _is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _seeding(thread: threading.Thread) -> _Seeding:
    return vars(thread).setdefault("_guard_seeding", _Seeding(itertools.count()))


def _set_seeding(seeding: _Seeding) -> None:
    vars(threading.current_thread())["_guard_seeding"] = seeding


def _own_generator() -> Any:
    if not hasattr(_mine, "generator"):
        me = threading.current_thread()
        if _is_main():
            _mine.generator = torch.default_generator
        else:
            if "_guard_seed" not in vars(me):  # it was started before install(), or from C++
                _give_seed(me, threading.main_thread(), torch.default_generator)
            _mine.generator = torch.Generator().manual_seed(vars(me)["_guard_seed"])
    return _mine.generator


def _choose_seed(thread: threading.Thread) -> None:
    # Inductor starts threads only when its cache is cold, so counting those would change later seeds.
    if not generators.is_compiling():
        _give_seed(thread, threading.current_thread(), _own_generator())


def _give_seed(thread: threading.Thread, starter: threading.Thread, generator: Any) -> None:
    """Take the `starter`'s next number that gives a seed which no living thread has."""
    seeding = _seeding(starter)
    with generators.no_modes():
        state = bytes(generator.get_state().tolist())
    with _choosing.held():
        for number in seeding.numbers:
            seed = int.from_bytes(hashlib.sha256(state + number.to_bytes(8)).digest()[:4])
            holder = _threads.get(seed)
            if holder is None or (holder.ident and holder not in threading.enumerate()):
                break
        _threads[seed] = thread
    follows = seeding if starter is threading.main_thread() else seeding.follows
    vars(thread).update(_guard_seed=seed, _guard_seeding=_Seeding(itertools.count(), follows))


def _seeds() -> None:
    if not generators.is_compiling():
        _own_generator()  # a thread that has none yet would otherwise be taken for unseeded just after this
        _set_seeding(_Seeding(itertools.count()))


def _restores() -> None:
    # Checkpointing and compiles put a state back within one thread, so they mean nothing to the others.
    if not generators.is_called_by("torch.", "contextlib."):
        _set_seeding(_Seeding(_after_a_restore))


@contextlib.contextmanager
def _forked(enabled: bool) -> Iterator[None]:
    """A seed inside fork_rng ends with the block, and so must its count of threads."""
    _own_generator()
    before = _seeding(threading.current_thread())
    try:
        yield
    finally:
        if enabled:
            _set_seeding(before)


def _seed_cuda(seed: int) -> None:
    (torch.cuda.manual_seed_all if _is_main() else torch.cuda.manual_seed)(seed)


def _warn_if_left_behind() -> None:
    follows = _seeding(threading.current_thread()).follows
    if follows and (follows is not _seeding(threading.main_thread()) or follows.numbers is _after_a_restore):
        warn_once(
            "with own_rng, the main thread's seed or restored state does not reach a worker that is drawing. "
            "Seed, save and restore inside each worker."
        )


def _warn_if_drawing_past(cpp_source: str) -> None:
    if "aoti_torch_cpu_bernoulli_" in cpp_source:  # it calls the CPU's kernel directly, and not through ours
        warn_once(
            "with own_rng, bernoulli_ under Inductor's cpp_wrapper still draws from the shared generator, so "
            "a worker's seeds and checkpoints miss it. Compile that code without cpp_wrapper."
        )
