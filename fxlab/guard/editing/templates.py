"""The language of an edit. A change is the new body of a function, or a dict of replacements within it.

A key of that dict is the text of an expression, an assignment, a del, a yield or a return; "f(" for any call
of f; or "if x:", "with f(" or "with x" for that whole statement. In the new code, `...` stands for what was
there, and `_guard` leads to the guard's files (see hooks.py).
"""

import ast
import pickle
import re
from collections.abc import Callable, Iterable
from typing import Any

from .errors import CannotApply

Change = str | dict[str, str]
MATCHED = (ast.Attribute, ast.Assign, ast.AugAssign, ast.Delete, ast.Global, ast.Return)
# Each copy of the guard has a global of its own, such as _fxlab_guard.
GLOBAL = "_" + __name__.removesuffix(".editing.templates").replace(".", "_").lstrip("_")
# A __del__ may run edited code as Python exits, when the globals of modules have become None.
IS_LOADED = "_guard is not None and _guard.in_dynamo is not None"

# Ctrl-C can land at any call, even that of end(), and a `with` statement would then never end the scope.
SCOPED = """\
{name} = _guard.{scope}
try:
    {name}.begin()
    ...
finally:
    try:
        {name}.end()
    except BaseException:
        {name}.end()
        raise"""


def inside(scope: str, name: str, unless_in_dynamo: bool = False) -> str:
    """Return a replacement that runs what was there inside a scope (see services/scopes.py).

    Args:
        scope: the call that makes it, such as "turns.Turn()".
        name: the local variable that holds it.
        unless_in_dynamo: for a function that dynamo traces, which is to see only torch's own code.
    """
    code = SCOPED.format(scope=scope, name=name)
    if unless_in_dynamo:
        return "if _guard.in_dynamo(): ...\nelse:" + f"\n{code}".replace("\n", "\n    ")
    return code


def make(changes: Iterable[Change], name: str, syntax: Any) -> None:
    """Make the `changes`, one after another, in the function of this `name` within the `syntax`."""
    for function in ast.walk(syntax):
        if isinstance(function, ast.FunctionDef) and function.name == name:
            break
    else:
        raise CannotApply(f"{syntax.name} does not have: {name}")
    for change in changes:
        if isinstance(change, str):
            function.body = fill(change, function.body)
        else:
            _replace(change, function)


def _replace(replacements: dict[str, str], function: Any) -> None:
    unused = set(replacements)

    def change(node: Any) -> Any:
        for key in _keys(node):
            if key in replacements:
                unused.discard(key)
                return fill(replacements[key], node)
        return transform_children(node, change)

    transform_children(function, change)
    if unused:
        raise CannotApply(f"{function.name} does not have: {', '.join(sorted(unused))}")


def _keys(node: Any) -> list[str]:
    """The keys that find this node."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.If):
        return [f"if {ast.unparse(node.test)}:"]
    if isinstance(node, ast.With):
        return [f"with {key}" for key in _keys(node.items[0].context_expr)]
    if isinstance(node, ast.Call):
        return [ast.unparse(node), f"{ast.unparse(node.func)}("]
    is_yield = isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield)
    return [ast.unparse(node)] if is_yield or isinstance(node, MATCHED) else []


def transform_children(node: ast.AST, change: Callable[[Any], Any]) -> ast.AST:
    """Replace each child of the `node` with change(child)."""
    transformer: Any = ast.NodeTransformer()
    transformer.visit = change
    return transformer.generic_visit(node)


def fill(template: str, original: Any) -> Any:
    """Return the `template`'s syntax, on the line of the `original`, which takes the place of each `...`."""
    is_expression = isinstance(original, ast.expr)
    tree: Any = ast.parse(re.sub(r"\b_guard\b", GLOBAL, template), mode="eval" if is_expression else "exec")
    for node in ast.walk(tree):
        ast.copy_location(node, original[0] if isinstance(original, list) else original)

    def put(node: Any) -> Any:
        gap = node if is_expression or not isinstance(node, ast.Expr) else node.value
        if isinstance(gap, ast.Constant) and gap.value is ...:
            return pickle.loads(pickle.dumps(original))  # deepcopy is ten times slower
        return transform_children(node, put)

    return put(tree).body
