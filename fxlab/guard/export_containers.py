"""Make other threads wait before they read a list or a dict of a model that is being exported.

An export ends by giving the model copies of those containers as it found them, which would undo a change.
Python finds a plain attribute without calling any method, so meanwhile the class gets a property for each.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_mine = threading.local()  # `properties`, by class and name, of this thread's export


@contextlib.contextmanager
def watched(model: Any, wait: Callable[[Any], object]) -> Iterator[None]:
    """In this block, reading one of the `model`'s containers first calls wait(its module)."""
    torchs_own, properties = vars(torch.nn.Module()), {}
    for module in model.modules() if threading.active_count() > 1 else ():
        for name, value in vars(module).copy().items():
            if isinstance(value, (list, dict)) and name not in torchs_own and not hasattr(type(module), name):
                properties[type(module), name] = _property(name, wait)
    with _in_place(properties):
        yield


def unwatched() -> contextlib.AbstractContextManager[None]:
    """An export compiles the branches of a cond, and dynamo cannot trace these properties."""
    return _in_place({})


@contextlib.contextmanager
def _in_place(properties: dict[tuple[type, str], property]) -> Iterator[None]:
    outer = getattr(_mine, "properties", {})
    _replace(outer, properties)
    try:
        yield
    finally:
        _replace(properties, outer)


def _replace(old: dict[tuple[type, str], property], new: dict[tuple[type, str], property]) -> None:
    for cls, name in old:
        delattr(cls, name)
    for (cls, name), each in new.items():
        setattr(cls, name, each)
    _mine.properties = new


def _property(name: str, wait: Callable[[Any], object]) -> property:
    def read(module: Any) -> Any:
        wait(module)
        if name not in vars(module):
            raise AttributeError(name)
        return vars(module)[name]

    def write(module: Any, value: Any) -> None:
        vars(module)[name] = value

    def delete(module: Any) -> None:
        del vars(module)[name]

    return property(read, write, delete)
