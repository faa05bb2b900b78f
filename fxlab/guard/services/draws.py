"""See each draw from torch's CPU generator, and send it to another generator if need be.

Every random function on the CPU ends in one of the OPERATORS. A small kernel in front of each fills in its
`generator` argument, and torch.random's functions are pointed at the same generator. The kernels are written
in Python, which slows each draw and has other side effects, so they are registered only once they are needed.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils import checkpoint

from ..editing.edits import Edits
from .waits import Holding, TimedLock
from .warning import warn_once

OPERATORS = (
    "bernoulli bernoulli_ binomial cauchy_ exponential_ geometric_ log_normal_ multinomial normal normal_ "
    "poisson random_ randperm rrelu_with_noise rrelu_with_noise_ _sample_dirichlet _standard_gamma uniform_"
)
SHARED: Any = torch.default_generator
# The function behind the non-reentrant checkpoint, and behind the composable one, which skips checkpoint().
NON_REENTRANT = max(name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant"))

# Each is called with "seed", "save" or "restore", and the seed or the state, just after torch has done that.
on_call: list[Callable[[str, Any], object]] = []
# With own_rng, the function that returns a thread's own generator. It is told whether a draw follows.
own_generator: list[Callable[[bool], Any]] = []
# With shared_generator, the function that makes each draw from the SHARED generator, given draw(generator).
around_draw: list[Callable[[Callable[[Any], Any]], Any]] = []
kernels: list[Any] = []  # the library that holds them, once they are registered
_registering = TimedLock("another thread's registering of kernels", seconds=5)


class _Mine(threading.local):
    copy: Any = None  # the generator of the compile that this thread is in


mine = _Mine()


def apply(edits: Edits) -> None:
    calls = {
        "get_rng_state": {"default_generator.get_state(": "_guard.draws.heard('save', ...)"},
        "set_rng_state": {"default_generator.set_state(": "_guard.draws.heard('restore', ..., new_state)"},
        "_manual_seed_impl": {"default_generator.manual_seed(": "_guard.draws.heard('seed', ..., seed)"},
        "seed": {"default_generator.seed(": "_guard.draws.heard('seed', ...)"},
        "initial_seed": {},
    }
    for function, hearing in calls.items():
        edits.rewrite(torch.random, function, hearing, {"default_generator": "_guard.draws.current()"})
    edits.described.append(f"registers a Python kernel at BackendSelect, once needed, for: {OPERATORS}")
    edits.on_undo(_remove_kernels)


def current(is_draw: bool = False) -> Any:
    """Return the generator that this thread draws from."""
    if mine.copy is not None and kernels:
        return mine.copy
    return own_generator[0](is_draw) if own_generator else SHARED


def heard(verb: str, result: Any, argument: Any = None) -> Any:
    """A compile saves and restores only to hide its own draws, so nobody is told of that."""
    for listener in on_call.copy() if mine.copy is None else ():
        listener(verb, result if argument is None else argument)
    return result


def in_function_forward() -> bool:
    """Return whether this is an autograd.Function's forward, where torch turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def as_bytes(state: torch.Tensor) -> bytes:
    """Return a generator's `state` in a form that can be kept and compared, unseen by a trace's modes."""
    with torch._C.DisableTorchFunction():
        return ctypes.string_at(state.data_ptr(), state.numel())


def state_of(generator: Any) -> bytes:
    """Return the state of a `generator` that other threads use, as as_bytes() gives it.

    get_state() makes a tensor while it holds the generator's lock. On Python 3.11 that can start the garbage
    collector, which may release the GIL, and another thread's get_state() then freezes the process. A clone
    cannot start the collector, and its own lock is private.
    """
    return as_bytes(generator.clone_state().get_state())


def set_state(generator: Any, state: bytes) -> Any:
    """Give a `generator` a `state` that as_bytes() has made, and return the generator."""
    with torch._C.DisableTorchFunction():
        return generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def register_kernels() -> None:
    """They stay until uninstall(), because removing one that another thread is running would crash."""
    if not kernels:
        Holding(_registering).run(_register)


def _register() -> None:
    if kernels:
        return
    library = torch.library.Library("aten", "IMPL")
    try:
        for packet in (getattr(torch.ops.aten, name) for name in OPERATORS.split()):
            for overload in packet.overloads():
                _register_for(getattr(packet, overload), library)
        kernels.append(library)
    finally:
        if not kernels:  # Ctrl-C has left it half made
            library._destroy()


def _register_for(operator: Any, library: Any) -> None:
    arguments = [argument.name for argument in operator._schema.arguments]
    if "generator" not in arguments or not operator.has_kernel_for_dispatch_key(DispatchKey.CPU):
        return
    if operator.has_kernel_for_dispatch_key(DispatchKey.BackendSelect):
        warn_once(f"{operator} has a kernel of yours, so it always draws from the shared generator")
        return
    # BackendSelect comes after autograd and Python's modes, so graphs are traced as before.
    library.impl(operator, _kernel(operator, arguments.index("generator")), "BackendSelect", with_keyset=True)


def _remove_kernels() -> None:
    while kernels:
        kernels.pop()._destroy()


@functools.cache
def _after_this_kernel(raw_keys: int) -> tuple[Any, bool]:
    """The keys that remain, and whether they lead to the CPU. Asking costs as much as a small draw."""
    keys = torch._C.DispatchKeySet.from_raw_repr(raw_keys).remove(DispatchKey.BackendSelect)
    # All of Inductor runs under the Python dispatcher, whose key would hide the device's.
    return keys, keys.remove(DispatchKey.PythonDispatcher).highestPriorityTypeId() == DispatchKey.CPU


def _kernel(operator: Any, position: int) -> Callable[..., Any]:
    redispatch = operator._handle.redispatch_boxed

    def fill_in_generator(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys, is_on_cpu = _after_this_kernel(keys.raw_repr())
        given = args[position] if len(args) > position else kwargs.get("generator")
        # random_split passes the shared generator by name.
        if not is_on_cpu or (given is not None and given._cdata != SHARED._cdata):
            return redispatch(keys, *args, **kwargs)

        def draw(generator: Any) -> Any:
            if generator is SHARED:
                return redispatch(keys, *args, **kwargs)
            return redispatch(keys, *args[:position], **kwargs | {"generator": generator})

        generator = current(is_draw=True)
        return around_draw[0](draw) if generator is SHARED and around_draw else draw(generator)

    return fill_in_generator
