"""Send a notebook's function to another process, and its result back."""

from __future__ import annotations

import functools
import importlib
import io
import linecache
import pickle
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle


class _MainGlobals:
    """Arrives as the globals of the receiver's __main__, which is where dynamo looks for a cell's globals."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_main, ()


@functools.cache
def _new_main() -> dict[str, Any]:
    sys.modules["__main__"] = main = ModuleType("__main__")  # the present one is fxlab's own
    return vars(main)


class _Pickler(cloudpickle.Pickler):
    is_a_reply = False

    def reducer_override(self, item: Any) -> Any:
        # Cloudpickle knows only plain modules, and torch's configs and backends are of subclasses.
        if isinstance(item, ModuleType) and type(item) is not ModuleType:
            return importlib.import_module, (item.__name__,)
        if self.is_a_reply:
            # The notebook has this class already, and a copy would overwrite its methods.
            if isinstance(item, type) and item.__module__ == "__main__" and "<" not in item.__qualname__:
                return pkgutil.resolve_name, (f"__main__:{item.__qualname__}",)
        elif isinstance(item, FunctionType) and item.__globals__.get("__name__") == "__main__":
            self.globals_ref[id(item.__globals__)] = _MainGlobals()
        return super().reducer_override(item)


def _dumps(value: object, is_a_reply: bool) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    pickler.is_a_reply = is_a_reply
    pickler.dump(value)
    return file.getvalue()


def file_of(function: Callable[..., Any]) -> str:
    """The name of the file that `function` was defined in, if it has one."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return code.co_filename if code else ""


def send(function: Callable[..., Any]) -> bytes:
    """Pickle `function` with all that it refers to, and with the lines of its file."""
    return _dumps((function, linecache.getlines(file_of(function))), is_a_reply=False)


def receive(sent: bytes) -> Callable[..., Any]:
    """Return the function that another process has `sent`."""
    function, lines = pickle.loads(sent)
    name = file_of(function)
    linecache.cache[name] = 0, None, lines, name  # or its tracebacks would show no source lines
    return function


def call_and_reply(folder: str, working_folder: str) -> None:
    """Call the function that was sent to `folder`, and leave its result there."""
    sys.path.append(working_folder)  # a notebook can import the files beside it
    result = receive(Path(folder, "function").read_bytes())()
    Path(folder, "result").write_bytes(_dumps(result, is_a_reply=True))
