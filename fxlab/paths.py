"""Where fxlab's own files are, in a checkout or an installed wheel."""

import ast
import functools
import hashlib
import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
FOR_OLDER_NOTEBOOKS = str(PACKAGE / "notebook" / "older")  # its __init__.py explains


def shipped(folder: str) -> Path:
    """`notebooks` or `data`: inside the package when installed, beside it in a checkout."""
    return PACKAGE / folder if (PACKAGE / folder).is_dir() else PACKAGE.parent / folder


@functools.cache
def guard_hash() -> str:
    """Tells one version of the guard's code from another. Comments, docstrings and layout do not count."""
    trees = [ast.parse(path.read_bytes()) for path in sorted((PACKAGE / "guard").glob("*.py"))]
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


def cache() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FXLAB_CACHE") or base / "fxlab").absolute()


def kernel_cache(torch_build: str, intra_op_threads: int) -> str:
    # A kernel cached under one thread count corrupts memory under another.
    return str(cache() / "inductor" / f"{torch_build}-threads{intra_op_threads}")


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never part of either."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
