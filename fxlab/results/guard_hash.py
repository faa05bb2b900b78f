"""The hash that each results file carries, so that a caption can tell when the guard has changed since."""

import ast
import functools
import hashlib

from ..paths import PACKAGE


@functools.cache
def guard_hash() -> str:
    """Tells one version of the guard's code from another. Comments, docstrings and layout do not count."""
    trees = [ast.parse(path.read_bytes()) for path in sorted((PACKAGE / "guard").rglob("*.py"))]
    return hashlib.sha256(ascii(_syntax(trees)).encode()).hexdigest()[:16]


def _syntax(node: object) -> object:
    """Like ast.dump() without docstrings. Each Python adds empty fields of its own, so those are left out."""
    if isinstance(node, list):
        return [_syntax(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _syntax(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
    return type(node).__name__, fields


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)
