"""The language of an edit: a dict from what to find in a function, to the code that replaces it.

A key is the text of an expression, an assignment, a del or a return; "f(" for any call of f; "if x:",
"with f(" or "with x" for that whole statement; or BODY. In the replacement, `...` stands for what was there,
and `_guard` leads to the guard's files (see hooks.py).
"""

import ast
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from .errors import CannotApply

BODY = "the whole body"
MATCHED = (ast.Attribute, ast.Assign, ast.AugAssign, ast.Delete, ast.Global, ast.Return)
# Each copy of the guard has a global of its own, such as _fxlab_guard.
GLOBAL = "_" + __name__.removesuffix(".editing.templates").replace(".", "_").lstrip("_")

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


def replace(changes: Mapping[str, str], inner: str, function: Any) -> None:
    """Make the `changes` in a `function`'s syntax, or in that of the `inner` function if one is named."""
    unused = set(changes)

    def change(node: Any) -> Any:
        for key in _keys(node):
            if key in changes:
                unused.discard(key)
                return fill(changes[key], node)
        return transform_children(node, change)

    for node in ast.walk(function):
        if isinstance(node, ast.FunctionDef) and node.name == (inner or function.name):
            if changes.keys() != {BODY}:  # the search is slow
                transform_children(node, change)
            if BODY in changes:
                node.body = fill(changes[BODY], node.body)
                unused.remove(BODY)
            break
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
    return [ast.unparse(node)] if isinstance(node, MATCHED) else []


def transform_children(node: ast.AST, change: Callable[[Any], Any]) -> ast.AST:
    """Replace each child of the `node` with change(child)."""
    transformer: Any = ast.NodeTransformer()
    transformer.visit = change
    return transformer.generic_visit(node)


def fill(template: str, original: Any) -> Any:
    """Return the `template`'s syntax, on the line of the `original`, which takes the place of each `...`."""
    is_expression = isinstance(original, ast.expr)
    tree: Any = ast.parse(template.replace("_guard.", f"{GLOBAL}."), mode="eval" if is_expression else "exec")
    for node in ast.walk(tree):
        ast.copy_location(node, original[0] if isinstance(original, list) else original)

    def put(node: Any) -> Any:
        gap = node if is_expression or not isinstance(node, ast.Expr) else node.value
        if isinstance(gap, ast.Constant) and gap.value is ...:
            return pickle.loads(pickle.dumps(original))  # deepcopy is ten times slower
        return transform_children(node, put)

    return put(tree).body
