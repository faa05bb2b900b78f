"""Change a function by compiling it again from its own source, and giving it the new code in place.

A wrapper would be another object and another frame, and torch looks at both. This way the function keeps
its identity and its line numbers, and references taken earlier see the change.
"""

import __future__

import ast
import contextlib
import dataclasses
import inspect
import pickle
import tokenize
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from . import hooks
from .errors import CannotApply
from .templates import GLOBAL

# Edited code carries its own syntax, as a last constant that starts with this. So a copy of the guard in
# another package, of this release or an earlier one, can make its edits on top.
SYNTAX = "the guard's syntax of this code"
# What one edit does: it changes a function's syntax in place, or maps an attribute's value to a new one.
Transform = Callable[[Any], Any]


@dataclasses.dataclass
class Function:
    """A function or a method of a module. Each of its edits changes its syntax in place."""

    module: ModuleType
    name: str

    def __post_init__(self) -> None:
        self._known: list[CodeType] = []  # the original, and then each code that was built from it
        self._changes: list[Transform] = []

    def rebuild(self, changes: list[Transform]) -> None:
        live = list(functions_in(self.module))
        running = next((each.__code__ for each in live if each.__code__.co_qualname == self.name), None)
        if running is None:
            raise CannotApply(f"{self.module.__name__} has no function {self.name}; already patched?")
        if running not in self._known:
            self._take_as_original(running)
        tree = self._tree(changes)
        new = _compile(tree, running)
        if new == self._unchanged:
            new = self._known[0]
        else:
            new = new.replace(co_consts=(*new.co_consts, (SYNTAX, pickle.dumps(tree))))
            vars(self.module)[GLOBAL] = hooks  # first, since another thread may run the new code at once
        self._known.append(new)
        self._changes = changes
        renewed = {code.co_qualname: code for code in nested_code(new)}
        replaced = [code for known in self._known for code in nested_code(known)]
        for function in live:
            if function.__code__ in replaced:
                function.__code__ = renewed[function.__code__.co_qualname]

    def text(self, changes: list[Transform]) -> str:
        """Return the source that these `changes` give, without comments."""
        return ast.unparse(_definition(self._tree(changes)))

    def _tree(self, changes: list[Transform]) -> Any:
        tree = pickle.loads(self._syntax)
        for change in changes:
            if change not in self._in_original:
                change(_definition(tree))
        return tree

    def _take_as_original(self, running: CodeType) -> None:
        """At the first edit, and again if another copy of the guard has since made its edits on top."""
        mismatch = f"{self.module.__name__}.{self.name} does not match its source; already patched?"
        try:
            tree = _syntax_of(running) or _parse(running, self.module)
            unchanged = _compile(tree, running)
        except (LookupError, StopIteration, SyntaxError, TypeError, tokenize.TokenError) as error:
            raise CannotApply(mismatch) from error
        if _outline(unchanged) != _outline(running):
            raise CannotApply(mismatch)
        self.line = _definition(tree).lineno
        self._syntax = pickle.dumps(tree)
        self._unchanged = unchanged
        self._in_original = self._changes
        self._known = [running]


def _syntax_of(code: CodeType) -> Any:
    match code.co_consts:
        case [*_, (str(label), syntax)] if label == SYNTAX:
            return pickle.loads(syntax)
    return None


def _definition(tree: Any) -> Any:
    return tree.body[0].body[0] if isinstance(tree.body[0], ast.ClassDef) else tree.body[0]


def _parse(code: CodeType, module: ModuleType) -> Any:
    """Only this function's lines, since parsing whole files would slow install()."""
    above = code.co_firstlineno - 1
    block = inspect.getblock(inspect.getsourcelines(module)[0][above:])
    owner, is_method, _ = code.co_qualname.partition(".")
    tree = ast.parse((f"class {owner}:" if is_method else "") + "\n" * above + "".join(block))
    if ast.get_docstring(_definition(tree)):  # the function object keeps its own
        del _definition(tree).body[0]
    return tree


def _compile(tree: Any, like: CodeType) -> CodeType:
    flags = like.co_flags & __future__.annotations.compiler_flag
    whole = compile(tree, like.co_filename, "exec", flags, dont_inherit=True)
    return next(code for code in nested_code(whole) if code.co_qualname == like.co_qualname)


def _outline(function: CodeType) -> list[object]:
    """What must agree between source and running code. The bytecode also depends on the file's imports."""
    return [
        (code.co_names, code.co_varnames, code.co_freevars, max(line or 0 for *_, line in code.co_lines()))
        for code in nested_code(function)
    ]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's `code`, and that of each function inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def functions_in(module: ModuleType) -> Iterator[FunctionType]:
    """The functions and methods that a module defines, under whatever decorators and wrappers."""
    pending, seen = list(vars(module).values()), set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if type(item) is FunctionType:
            if item.__globals__ is vars(module):
                yield item
            pending.append(vars(item).get("__wrapped__"))
            for cell in item.__closure__ or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    pending.append(cell.cell_contents)
        elif issubclass(type(item), type):  # gevent puts a subclass in the place of threading.Thread
            pending += (
                vars(item).values() if vars(item).get("__module__") == module.__name__ else item.__bases__
            )
        elif type(item) is property:
            pending += [item.fget, item.fset]
        elif hasattr(type(item), "__get__"):  # staticmethod, functools.cache, a tracing library's proxy
            pending.append(getattr(item, "__wrapped__", None))
