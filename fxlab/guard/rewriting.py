"""Change a function by compiling it again from its own source, and giving it the new code in place.

A wrapper would be another object and another frame, and torch looks at both. This way the function keeps
its identity and its line numbers, and references taken earlier see the change.
"""

import __future__

import ast
import contextlib
import functools
import inspect
import pickle
import re
import tokenize
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .edits import CannotApply, Edits, Rewrite

BODY = "the whole body"
MATCHED = (ast.Call, ast.Attribute, ast.Name, ast.Assign, ast.Global, ast.Return)

# Rewritten code carries its own syntax, as a last constant that starts with this. That lets a later change
# build on it, even one that a copy of this folder makes from another package.
SYNTAX = "the guard's syntax of this code"


def rewrite(edits: Edits, module: ModuleType, name: str, changes: Mapping[str, str], **hooks: object) -> None:
    """In one function, replace the BODY, or the code that reads like a key. "f(" means any call of f.

    In a replacement, `...` stands for what was there. The hooks become globals of the module, for it to use.
    """
    unused, (outer, _, inner) = set(changes), name.partition(".<locals>.")

    def change(node: Any) -> Any:
        text = ast.unparse(node) if isinstance(node, MATCHED) else ""
        text = f"if {ast.unparse(node.test)}:" if isinstance(node, ast.If) else text
        called = f"{ast.unparse(node.func)}(" if isinstance(node, ast.Call) else None
        key = next((key for key in changes if key in (text, called)), None)
        if key is None:
            return transform_children(node, change)
        unused.discard(key)
        return fill(changes[key], node)

    def edit(function: Any) -> None:
        for node in ast.walk(function):
            if isinstance(node, ast.FunctionDef) and node.name == (inner or function.name):
                if changes.keys() != {BODY}:  # the search is slow
                    transform_children(node, change)
                node.body = fill(changes.get(BODY, "..."), node.body)
                unused.discard(BODY)
                return

    for hook, value in hooks.items():  # first, since another thread may run the new code at once
        edits.set(module, hook, value)
    recompile(edits, module, lambda qualname, _: qualname == outer, edit)
    if unused:
        raise CannotApply(f"{module.__name__}.{name} does not have: {', '.join(sorted(unused))}")


def transform_children(node: ast.AST, change: Callable[[Any], Any]) -> ast.AST:
    transformer: Any = ast.NodeTransformer()
    transformer.visit = change
    return transformer.generic_visit(node)


def fill(template: str, original: Any) -> Any:
    """The template's syntax, on the line of the original, which takes the place of `...`."""
    is_expression = isinstance(original, ast.expr)
    tree: Any = ast.parse(template, mode="eval" if is_expression else "exec")
    for node in ast.walk(tree):
        ast.copy_location(node, original[0] if isinstance(original, list) else original)

    def put(node: Any) -> Any:
        is_gap = isinstance(node, ast.expr if is_expression else ast.Expr) and ast.unparse(node) == "..."
        return original if is_gap else transform_children(node, put)

    return put(tree).body


def recompile(
    edits: Edits, module: ModuleType, wanted: Callable[[str, str], bool], edit: Callable[[Any], object]
) -> None:
    """Apply edit() to the syntax of each function or method for which wanted(name, its text) holds."""
    live = list(functions_in(module))
    for name, line, text in _definitions(inspect.getsource(module)):
        if not wanted(name, text):
            continue
        running = next((f.__code__ for f in live if f.__code__.co_qualname == name), None)
        tree = _syntax_of(running) or _parse(name, line, text)
        old = _compile(tree, name, module)
        if running is None or _outline(old) != _outline(running):
            raise CannotApply(f"{module.__name__}.{name} does not match its source; already patched?")
        before = pickle.dumps(_function(tree))  # deepcopy is ten times slower
        edit(_function(tree))
        new = _compile(tree, name, module)
        if new == old:  # only a comment mentioned what was wanted
            continue
        new = new.replace(co_consts=(*new.co_consts, (SYNTAX, pickle.dumps(tree))))
        edits.rewritten.append(Rewrite(module, name, before, _function(tree)))
        renewed = {code.co_qualname: code for code in nested_code(new)}
        for function in live:
            if function.__code__ in nested_code(running):
                edits.on_undo(functools.partial(setattr, function, "__code__", function.__code__))
                function.__code__ = renewed[function.__code__.co_qualname]


def _syntax_of(code: CodeType | None) -> Any:
    match code and code.co_consts:
        case [*_, (str(mark), syntax)] if mark == SYNTAX:
            return pickle.loads(syntax)
    return None


def _function(tree: Any) -> Any:
    return tree.body[0].body[0] if isinstance(tree.body[0], ast.ClassDef) else tree.body[0]


def _definitions(source: str) -> Iterator[tuple[str, int, str]]:
    """Name, first line, and the text up to the next. Parsing whole files would add a second to install()."""
    for name, line, text in _split_before("def |class ", source):
        if text.startswith("def"):
            yield name, line, text
        else:
            yield from ((f"{name}.{m}", line + at, body) for m, at, body in _split_before("    def ", text))


def _split_before(keyword: str, text: str) -> Iterator[tuple[str, int, str]]:
    line, head = 0, re.compile(rf"(?:{keyword})\w+")
    for part in re.split(rf"\n(?={head.pattern})", text):
        if named := head.match(part):
            yield named[0].split()[1], line, part + "\n"
        line += part.count("\n") + 1


def _parse(name: str, line: int, text: str) -> Any:
    owner, is_method, _ = name.partition(".")
    try:
        block = "".join(inspect.getblock(text.splitlines(keepends=True)))
        tree = ast.parse((f"class {owner}:" if is_method else "") + "\n" * line + block)
    except (SyntaxError, tokenize.TokenError) as error:
        raise CannotApply(f"cannot read the source of {name}") from error
    if ast.get_docstring(_function(tree)):  # the function object keeps its own
        del _function(tree).body[0]
    return tree


def _compile(tree: Any, name: str, module: ModuleType) -> CodeType:
    lazy = __future__.annotations
    flags = lazy.compiler_flag if vars(module).get("annotations") is lazy else 0
    whole = compile(tree, str(module.__file__), "exec", flags, dont_inherit=True)
    return next(code for code in nested_code(whole) if code.co_qualname == name)


def _outline(function: CodeType) -> list[object]:
    """What must agree between source and running code. The bytecode also depends on the file's imports."""
    return [
        (code.co_names, code.co_varnames, code.co_freevars, max(line or 0 for *_, line in code.co_lines()))
        for code in nested_code(function)
    ]


def nested_code(code: CodeType) -> Iterator[CodeType]:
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
