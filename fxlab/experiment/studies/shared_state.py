"""Everything that a second thread can see of torch's state, found without knowing any of it by name."""

from __future__ import annotations

import contextlib
import functools
import operator
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils._config_module import ConfigModule

OTHER_MODULES = ("builtins", "math", "warnings")
CONTAINERS = (dict, list, set, deque)
LARGEST_COMPARED = 300  # a larger container is compared by its length
OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)  # they only cache their own lookups
MANY = 30
ABSENT = object()


def namespaces() -> Iterator[tuple[str, Any]]:
    """Of every module, of its classes, and of the objects of torch's classes that it holds."""
    modules = {n: m for n, m in list(sys.modules.items()) if n.partition(".")[0] in ("torch", *OTHER_MODULES)}
    for name, module in modules.items():
        if isinstance(module, ModuleType):
            yield name, vars(module)
            for value in list(vars(module).values()):
                if issubclass(type(value), type) and vars(value).get("__module__") == name:
                    yield f"{name}.{value.__qualname__}", vars(value)


def _attributes(spaces: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    return [(f"{prefix}.{name}", value) for prefix, space in spaces for name, value in list(space.items())]


def snapshot() -> dict[str, object]:
    """Every attribute in namespaces(), by its full name."""
    return dict(_attributes(namespaces()))


class Setting(NamedTuple):
    get: Callable[[], Any]
    change: Callable[[], object] | None = None  # to any other value


def settings() -> dict[str, Setting]:
    """State in C++: every getter of torch._C that needs no argument, paired by name with its setter."""
    functions: dict[str, Any] = {
        name: value for name, value in vars(torch._C).items() if type(value) is type(len)
    }
    setters = {key(name): value for name, value in functions.items() if re.match("_?set_", name)}
    found = {}
    for name, get in sorted(functions.items()):
        with contextlib.suppress(Exception):
            if (
                re.match("_?(get|is)_", name)
                and isinstance(get(), (int, str, torch.dtype))
                and get() == get()
            ):
                can_flip = key(name) in setters and not isinstance(get(), str)
                flip = functools.partial(_flip, get, setters[key(name)]) if can_flip else None
                found[key(name)] = Setting(get, flip)
    # These need arguments, or are no functions of torch._C.
    precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
    set_precision = functools.partial(torch._C._set_fp32_precision_setter, "cuda", "matmul")
    found["fp32_precision"] = Setting(
        precision, lambda: set_precision("ieee" if precision() == "tf32" else "tf32")
    )
    found["generator"] = Setting(lambda: hash(tuple(torch.get_rng_state().tolist())), lambda: torch.rand(1))
    found["python_generator"] = Setting(lambda: hash(random.getstate()), random.random)
    return found


def key(function_name: str) -> str:
    """What a getter or a setter is about."""
    about = re.sub("^_?(get|set|is)_|_(enabled|setter)$", "", function_name)
    return {"state": "generator", "setstate": "python_generator"}.get(about, about)


def _flip(get: Callable[[], Any], put: Callable[[Any], object]) -> None:
    put(torch.float64 if get() is torch.float32 else type(get())(not get()))


class Baseline:
    """Make it, and ask it, on the thread whose view is wanted."""

    def __init__(self) -> None:
        spaces = list(namespaces())
        spaces += [(name, vars(value)) for name, value in _held_in(spaces) if _is_torch_object(value)]
        self.spaces = [(prefix, space, dict(space)) for prefix, space in spaces]
        readers: dict[str, Callable[[], object]] = {f"C++ {n}": s.get for n, s in settings().items()}
        for name, value in _held_in(spaces):
            if issubclass(type(value), CONTAINERS) and not name.endswith("__"):
                readers[name] = functools.partial(_contents, value)
            elif issubclass(type(value), ConfigModule):
                readers[value.__name__] = functools.partial(_overrides, value)
        self.readers = [(name, read, read()) for name, read in readers.items()]

    def changes(self) -> dict[str, tuple[object, object]]:
        """By name, what it was and what it is."""
        found = {name: (old, new) for name, read, old in self.readers if (new := read()) != old}
        for prefix, space, before in self.spaces:
            if len(space) != len(before) or not all(map(operator.is_, space.values(), before.values())):
                pairs = {
                    name: (before.get(name, ABSENT), space.get(name, ABSENT)) for name in {*before, *space}
                }
                changed = sorted(name for name, (old, new) in pairs.items() if old is not new)
                for name in changed:  # many at once are one piece
                    found[f"{prefix}.{name if len(changed) < MANY else '*'}"] = pairs[name]
        return found


def _held_in(spaces: list[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
    """Each object once. One that many modules import gets its name from the first to finish loading."""
    return {id(value): (name, value) for name, value in reversed(_attributes(spaces))}.values()


def _is_torch_object(value: object) -> bool:
    kind = type(value)
    is_plain = not issubclass(kind, (type, ModuleType, torch.Tensor, *OPERATORS)) and kind.__dictoffset__ != 0
    return is_plain and kind.__module__.startswith("torch")


class _Contents(tuple[object, ...]):
    pass


def _contents(container: Any) -> object:
    items = dict.values(container) if isinstance(container, dict) else container
    return _Contents((len(container), *(map(id, items) if len(container) <= LARGEST_COMPARED else ())))


def _overrides(config: Any) -> object:
    values = (entry.user_override for entry in config._config.values())
    return _Contents(repr(value.get(None) if hasattr(value, "reset") else value) for value in values)


def describe(value: object) -> str:
    if value is None or isinstance(value, (bool, int, torch.dtype)):
        return repr(value)
    if isinstance(value, _Contents):
        return "changed in place"
    if code := getattr(value, "__code__", None):
        return f"function {code.co_name}"
    return "absent" if value is ABSENT else f"a {type(value).__name__}"
