"""Send a notebook's function to another process, and its result back."""

from __future__ import annotations

import functools
import importlib.util
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

CACHED_FUNCTION = type(functools.cache(int))


class _MainGlobals:
    """Arrives as the globals of the receiver's __main__, which is where dynamo looks for a cell's globals."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_main, ()


@functools.cache
def _new_main() -> dict[str, Any]:
    sys.modules["__main__"] = main = ModuleType("__main__")  # the present one is fxlab's own
    return vars(main)


def _code_with_source(marshalled: bytes, lines: list[str]) -> CodeType:
    """A cell has no file. Tracebacks and torch.jit.script find its lines in linecache."""
    code = marshal.loads(marshalled)
    linecache.cache[code.co_filename] = 0, None, lines, code.co_filename
    return code


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, value: object, is_a_reply: bool = False) -> None:
        super().__init__(file := io.BytesIO())
        self.is_a_reply = is_a_reply
        self.files: set[str] = set()  # of the code that travels whole, and not by its name
        self.dump(value)
        self.pickled = file.getvalue()

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, CodeType):  # cloudpickle would give the code of every cell one file name
            self.files.add(item.co_filename)
            return _code_with_source, (marshal.dumps(item), linecache.getlines(item.co_filename))
        # Cloudpickle knows only plain modules, and torch's configs and backends are of subclasses.
        if isinstance(item, ModuleType) and type(item) is not ModuleType:
            return importlib.import_module, (item.__name__,)
        if isinstance(item, CACHED_FUNCTION):  # pickle sends it by a name that a cell's function lacks there
            cached: Any = item
            if cached.__module__ == "__main__" or "<" in cached.__qualname__:
                return _cached, (cached.__wrapped__, cached.cache_parameters())
        if isinstance(item, functools.cached_property):  # in Python 3.11 it holds a lock
            return type(item), (item.func,), {"attrname": item.attrname}
        if self.is_a_reply:
            # The notebook has this class already, and a copy would overwrite its methods.
            if isinstance(item, type) and item.__module__ == "__main__" and "<" not in item.__qualname__:
                return pkgutil.resolve_name, (f"__main__:{item.__qualname__}",)
        elif isinstance(item, FunctionType) and item.__globals__.get("__name__") == "__main__":
            self.globals_ref[id(item.__globals__)] = _MainGlobals()
        return super().reducer_override(item)


def files_of(function: Any) -> set[str]:
    """The names of the file that defines `function`, and of the cells whose code travels with it."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return _Pickler((function, code)).files


def _is_installed(path: object) -> bool:
    return "-packages" in str(path)


def send(function: Callable[..., Any]) -> bytes:
    """Pickle `function` with all that it refers to, and with where this process finds its modules."""
    specs = [getattr(module, "__spec__", None) for module in list(sys.modules.values())]
    # After a change of folder, the search path no longer leads to a module that was imported before it.
    own_modules = {
        spec.name: spec.origin
        for spec in specs
        if spec and spec.has_location and not _is_installed(spec.origin)
        if spec.name.partition(".")[0] not in {"torch", *sys.stdlib_module_names}
    }
    return pickle.dumps((sys.executable, sys.path, own_modules, _Pickler(function).pickled))


def receive(sent: bytes) -> Callable[..., Any]:
    """Return the function that another process has `sent`."""
    python, search_path, own_modules, pickled = pickle.loads(sent)
    if python == sys.executable:
        sys.path[:] = search_path
    else:  # the sender's packages are built for another torch
        sys.path += [folder for folder in search_path if not _is_installed(folder)]

    def find_spec(name: str, *_: object) -> Any:
        return (
            importlib.util.spec_from_file_location(name, own_modules[name]) if name in own_modules else None
        )

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))
    return pickle.loads(pickled)


def call_and_reply(folder: str) -> None:
    """Call the function that was sent to `folder`, and leave its result there."""
    result = receive(Path(folder, "function").read_bytes())()
    Path(folder, "result").write_bytes(_Pickler(result, is_a_reply=True).pickled)
