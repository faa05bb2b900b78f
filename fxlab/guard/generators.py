"""Let a thread draw from a CPU generator of its own, where torch would use the shared one.

Every random function on the CPU ends in one of the OPERATORS. A small kernel in front of each fills in its
`generator` argument, and torch.random's functions are pointed at the same generator. The kernels are written
in Python, which slows each draw and has other side effects, so they are registered only once they are needed.
"""

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey

from .edits import Edits
from .rewriting import rewrite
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


_mine = _Mine()
_libraries: list[Any] = []  # one, once the kernels are registered
_registering = TimedLock("another thread's registering of kernels", seconds=5)


def outside_compiles() -> Any:
    """The own_rng option replaces this function, and the next."""
    return default_generator


def before_a_draw() -> None:
    pass


def current() -> Any:
    return _mine.copies[-1] if _mine.copies and _libraries else outside_compiles()


def is_compiling() -> bool:
    return bool(_mine.copies)


@contextlib.contextmanager
def private_copy() -> Iterator[None]:
    """In this block the thread draws from a copy of its generator, if the kernels have been registered."""
    copies, copy = _mine.copies, current().clone_state()
    copies.append(copy)
    try:
        yield
    finally:
        copies.remove(copy)


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    """A generator's state is a tensor, which a trace's modes must not see."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def route_draws(edits: Edits) -> None:
    if "_guard_generator" in vars(torch.random):  # two patches need this
        return
    for name in FUNCTIONS:
        rewrite(
            edits, torch.random, name, {"default_generator": "_guard_generator()"}, _guard_generator=current
        )
    edits.described.append(f"registers a Python kernel at BackendSelect, once needed, for: {OPERATORS}")
    edits.on_undo(_remove_kernels)


def register_kernels() -> None:
    """They stay until uninstall(), because removing one that another thread is running would crash."""
    with _registering.held():
        if not _libraries:
            _libraries.append(torch.library.Library("aten", "IMPL"))
            _register_in(_libraries[0])


def switch_to_the_copy() -> None:
    """For a compile that has had the shared generator to itself so far: undo its draws, and leave it."""
    if _mine.copies and not _libraries:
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
    while _libraries:
        _libraries.pop()._destroy()


def _kernel(operator: Any, position: int) -> Callable[..., Any]:
    def fill_in_generator(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys, generator = keys.remove(DispatchKey.BackendSelect), current()
        # All of Inductor runs under the Python dispatcher, whose key would hide the device's.
        if (
            generator is not default_generator
            and keys.remove(DispatchKey.PythonDispatcher).highestPriorityTypeId() == DispatchKey.CPU
        ):
            given = args[position] if len(args) > position else kwargs.get("generator")
            # random_split passes the shared generator by name.
            if given is None or given._cdata == default_generator._cdata:
                before_a_draw()
                args = args[:position]
                kwargs["generator"] = generator
        return operator.redispatch(keys, *args, **kwargs)

    return fill_in_generator


def is_called_by(*packages: str) -> bool:
    """Whether the nearest caller outside the guard, and the functions that it hooks, is in these packages."""
    modules = (f"{frame.f_globals.get('__name__')}." for frame, _ in traceback.walk_stack(None))
    hooked = (f"{__package__}.", "threading.", "concurrent.", "torch.random.")
    return next((name for name in modules if not name.startswith(hooked)), "").startswith(packages)
