"""Let one thread use a copy of Python's generator for a moment, while the others go on with the real one.

Putting another state in the shared generator would not do: what other threads drew from it would come again.
"""

import contextlib
import functools
import random
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

SHARED: Any = vars(random)["_inst"]
# The rest of the module's functions get their numbers from the first two, by way of the SHARED object.
SOURCES = ("random", "getrandbits")
FUNCTIONS = (*SOURCES, "seed", "getstate", "setstate", "gauss")
_copies: dict[int, random.Random] = {}  # by thread
_changing = threading.RLock()


class _Redirecting(ModuleType):
    """The class of the `random` module meanwhile. Other threads and dynamo's guards see no change."""

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if (
            name in FUNCTIONS
            and threading.get_ident() in _copies
            and getattr(found, "__self__", None) is SHARED
        ):
            return functools.partial(_call, name)  # not the copy's own method, which an import might keep
        return found


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(random.Random, name)(_copies.get(threading.get_ident(), SHARED), *args, **kwargs)


def copy() -> random.Random:
    made = random.Random()
    made.setstate(SHARED.getstate())
    return made


@contextlib.contextmanager
def redirected(to: random.Random) -> Iterator[None]:
    """In this block, this thread's calls of the `random` module's functions go `to` another generator."""
    me = threading.get_ident()
    if me in _copies:
        yield
        return
    with _changing:
        _copies[me] = to
        random.__class__ = _Redirecting
        vars(SHARED).update({name: functools.partial(_call, name) for name in SOURCES})
    try:
        yield
    finally:
        with _changing:
            del _copies[me]
            if not _copies:
                random.__class__ = ModuleType
                del SHARED.random, SHARED.getrandbits
