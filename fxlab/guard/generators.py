"""Let a thread draw from a CPU generator of its own, where torch would use the shared one.

Every random function on the CPU ends in one of the OPERATORS. A small kernel in front of each fills in its
`generator` argument, and torch.random's functions are pointed at the same generator.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey

from .edits import Edits
from .rewriting import rewrite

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


def outside_compiles() -> Any:
    """The own_rng option replaces this function."""
    return default_generator


def current() -> Any:
    return _mine.copies[-1] if _mine.copies else outside_compiles()


def is_compiling() -> bool:
    return bool(_mine.copies)


@contextlib.contextmanager
def private_copy() -> Iterator[None]:
    """In this block the thread draws its usual numbers, but its generator stays as it is."""
    copies, copy = _mine.copies, current().clone_state()
    copies.append(copy)
    try:
        yield
    finally:
        copies.remove(copy)


def route_draws(edits: Edits) -> None:
    if "_guard_generator" in vars(torch.random):  # two patches need this
        return
    for name in FUNCTIONS:
        rewrite(
            edits, torch.random, name, {"default_generator": "_guard_generator()"}, _guard_generator=current
        )
    library = torch.library.Library("aten", "IMPL")
    edits.on_undo(library._destroy)
    for packet in (getattr(torch.ops.aten, name) for name in OPERATORS.split()):
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            arguments = [argument.name for argument in operator._schema.arguments]
            if "generator" in arguments and operator.has_kernel_for_dispatch_key(DispatchKey.CPU):
                # BackendSelect comes after autograd and Python's modes, so graphs are traced as before.
                library.impl(operator, _kernel(operator, arguments), "BackendSelect", with_keyset=True)
                edits.described.append(f"registers a kernel for {operator.name()} at BackendSelect")


def _kernel(operator: Any, arguments: list[str]) -> Callable[..., Any]:
    position = arguments.index("generator")

    def fill_in_generator(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys, generator = keys.remove(DispatchKey.BackendSelect), current()
        if generator is not default_generator and keys.highestPriorityTypeId() == DispatchKey.CPU:
            given = args[position] if len(args) > position else kwargs.get("generator")
            if (
                given is None or given._cdata == default_generator._cdata
            ):  # random_split passes the shared one
                args, kwargs["generator"] = args[:position], generator
        return operator.redispatch(keys, *args, **kwargs)

    return fill_in_generator
