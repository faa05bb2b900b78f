"""Let a thread draw from a CPU generator of its own, where torch would use the shared one.

Every random function on the CPU ends in one of the OPERATORS. A small kernel in front of each fills in its
`generator` argument, and torch.random's functions are pointed at the same generator. The kernels are written
in Python, which slows each draw and has other side effects, so they are registered only once they are needed.
"""

import contextlib
import functools
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._C import DispatchKey

from . import hand_overs, replays, streams
from .edits import Edits
from .rewriting import BODY, rewrite
from .waits import TimedLock
from .warning import warn_once

OPERATORS = (
    "bernoulli bernoulli_ binomial cauchy_ exponential_ geometric_ log_normal_ multinomial normal normal_ "
    "poisson random_ randperm rrelu_with_noise rrelu_with_noise_ _sample_dirichlet _standard_gamma uniform_"
)
FUNCTIONS = ("get_rng_state", "set_rng_state", "_manual_seed_impl", "seed", "initial_seed")
default_generator: Any = torch.default_generator


class _Mine(threading.local):
    def __init__(self) -> None:
        self.copies: list[Any] = []  # for the compiles that this thread is in, the innermost last


class _Alone:
    """What the main thread did before there was another. Noting more would slow a program with one thread."""

    has_saved = False
    forked: Any = None  # the state that an open fork_rng will restore

    def unfork(self) -> None:
        self.forked = None


_mine = _Mine()
alone = _Alone()
libraries: list[Any] = []  # one, once the kernels are registered
started_by_compiles: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # Inductor's pool, for one
_registering = TimedLock("another thread's registering of kernels", seconds=5)


def before_a_draw() -> None:
    """The own_rng option replaces this function."""


def when_registered() -> None:
    """The shared_generator patch replaces this function."""


def current() -> Any:
    return _mine.copies[-1] if _mine.copies and libraries else streams.my_claim().stream.generator


def has_company() -> bool:
    """Whether the program has a thread besides the main one. Torch's own helpers do not count."""
    others = set(threading.enumerate()) - {threading.main_thread(), *started_by_compiles}
    return not (hand_overs.is_main() or streams.in_backward()) or not all(map(_is_autograds, others))


def _is_autograds(thread: threading.Thread) -> bool:
    """Python lists a thread that C++ started as a dummy, and only the system knows its name."""
    with contextlib.suppress(OSError):
        name = Path(f"/proc/self/task/{thread.native_id}/comm")
        return isinstance(thread, threading._DummyThread) and name.read_text().startswith("pt_autograd")
    return False


def is_compiling() -> bool:
    return bool(_mine.copies)


@contextlib.contextmanager
def private_copy() -> Iterator[None]:
    """In this block the thread draws from a copy of its generator, if the kernels have been registered."""
    copies, copy = _mine.copies, current().clone_state()
    copies.append(copy)
    had_saved = alone.has_saved
    try:
        yield
    finally:
        copies.remove(copy)
        alone.has_saved = had_saved  # a compile's own save is no reason to register the kernels later


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    """A generator's state is a tensor, which a trace's modes must not see."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def route_draws(edits: Edits) -> None:
    if "_guard_generator" in vars(torch.random):  # two patches need this
        return
    hand_overs.listen(edits)
    choosing = {"default_generator": "_guard_generator() if _guard_kernels else ..."}
    for name in FUNCTIONS:
        rewrite(edits, torch.random, name, choosing, _guard_generator=current, _guard_kernels=libraries)
    backward = (
        "if _guard_kernels and not _guard_in_dynamo():\n with _guard_backward(t_outputs): ...\nelse: ..."
    )
    hooks = {"_guard_backward": streams.backward_from, "_guard_in_dynamo": torch.compiler.is_dynamo_compiling}
    rewrite(
        edits,
        torch.autograd.graph,
        "_engine_run_backward",
        {BODY: backward},
        _guard_kernels=libraries,
        **hooks,
    )
    edits.described.append(f"registers a Python kernel at BackendSelect, once needed, for: {OPERATORS}")
    edits.on_undo(_remove_kernels)


def register_kernels() -> None:
    """They stay until uninstall(), because removing one that another thread is running would crash."""
    if libraries:
        return
    with _registering.held():
        if not libraries:
            library = torch.library.Library("aten", "IMPL")
            _register_in(library)
            when_registered()
            libraries.append(library)


def switch_to_the_copy() -> None:
    """For a compile that has had the shared generator to itself so far: undo its draws, and leave it."""
    if _mine.copies and not libraries:
        with no_modes():
            default_generator.set_state(_mine.copies[0].get_state())
    register_kernels()


def _register_in(library: Any) -> None:
    for packet in (getattr(torch.ops.aten, name) for name in OPERATORS.split()):
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            arguments = [argument.name for argument in operator._schema.arguments]
            if "generator" not in arguments or not operator.has_kernel_for_dispatch_key(DispatchKey.CPU):
                continue
            if operator.has_kernel_for_dispatch_key(DispatchKey.BackendSelect):
                warn_once(f"{operator} has a kernel of yours, so it always draws from the shared generator")
                continue
            # BackendSelect comes after autograd and Python's modes, so graphs are traced as before.
            kernel = _kernel(operator, arguments.index("generator"))
            library.impl(operator, kernel, "BackendSelect", with_keyset=True)


def _remove_kernels() -> None:
    while libraries:
        libraries.pop()._destroy()


@functools.cache
def _after_this_kernel(raw_keys: int) -> tuple[Any, bool]:
    """The keys that remain, and whether they lead to the CPU. Asking costs as much as a small draw."""
    keys = torch._C.DispatchKeySet.from_raw_repr(raw_keys).remove(DispatchKey.BackendSelect)
    # All of Inductor runs under the Python dispatcher, whose key would hide the device's.
    return keys, keys.remove(DispatchKey.PythonDispatcher).highestPriorityTypeId() == DispatchKey.CPU


def _kernel(operator: Any, position: int) -> Callable[..., Any]:
    redispatch = operator._handle.redispatch_boxed

    def draw(generator: Any, keys: Any, args: Any, kwargs: Any) -> Any:
        if generator is not default_generator:
            args, kwargs["generator"] = args[:position], generator
        return redispatch(keys, *args, **kwargs)

    def fill_in_generator(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys, is_on_cpu = _after_this_kernel(keys.raw_repr())
        given = args[position] if len(args) > position else kwargs.get("generator")
        # random_split passes the shared generator by name.
        if not is_on_cpu or (given is not None and given._cdata != default_generator._cdata):
            return redispatch(keys, *args, **kwargs)
        if _mine.copies:
            return draw(_mine.copies[-1], keys, args, kwargs)
        before_a_draw()
        job, claim = hand_overs.mine.job, streams.my_claim()
        with (stream := claim.stream).lock:  # a short cut, for when there is nothing to record or to move
            is_on_top = claim.stream is stream and claim in stream.claims[-1:]
            if is_on_top and not (job.tracks or job.notes or claim.replay):
                return draw(stream.generator, keys, args, kwargs)
        with streams.held() as claim:
            generator, tracks = claim.stream.generator, replays.my_tracks(claim)
            if tracks:
                replays.catch_up(tracks, generator, to_draw=True)
            drawn = draw(generator, keys, args, kwargs)
            if tracks:
                replays.moved(tracks, generator)
            return drawn

    return fill_in_generator


def is_called_by(*packages: str) -> bool:
    """Whether the nearest caller outside the guard, and the functions that it hooks, is in these packages."""
    modules = (f"{frame.f_globals.get('__name__')}." for frame, _ in traceback.walk_stack(None))
    hooked = (f"{__package__}.", "threading.", "concurrent.", "torch.random.")
    return next((name for name in modules if not name.startswith(hooked)), "").startswith(packages)
