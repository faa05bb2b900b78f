"""Find definitions in the installed torch by syntax, and show them with their true line numbers."""

from __future__ import annotations

import ast
import difflib
import html
import importlib.util
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .errors import FxlabError, file_errors
from .paths import PACKAGE
from .results.showing import without_math

__all__ = ["Listing", "find", "flag_uses"]

Folder = str | os.PathLike[str] | None
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

HOMES = {"compile_wrapper": "_dynamo/eval_frame.py"}
FLAG_HOME = "fx/_symbolic_trace.py"
# Up to torch 2.13 the flag is a global; later it is a threading.local behind a getter and a setter.
FLAG_NAMES = ("_is_fx_tracing_flag", "_is_fx_tracing_tls")
FLAG_FUNCTIONS = {
    "is_fx_tracing": "asks",
    "is_fx_symbolic_tracing": "asks",
    "_get_is_fx_tracing": "reads",
    "_set_is_fx_tracing": "writes",
    "_is_fx_tracing_context": "writes",
}


@dataclass(frozen=True)
class Listing:
    """Lines of one file. Displays highlighted in Jupyter, and as numbered text elsewhere."""

    file: str
    text: str  # the whole file, so that any part of it can be coloured correctly
    shown: tuple[int, ...]
    marked: tuple[int, ...] = ()

    def lines_with(self, *needles: str) -> list[int]:
        lines = self.text.split("\n")
        return [number for number in self.shown if any(needle in lines[number - 1] for needle in needles)]

    def focus(self, *needles: str | int, before: int = 1, after: int = 1) -> Listing:
        """Highlight these lines, or those that hold these strings, and fold away the lines far from them."""
        marked = self.lines_with(*(n for n in needles if isinstance(n, str)))
        marked += [n for n in self.shown if n in needles]
        if not marked:
            raise FxlabError(f"none of {needles} is in this part of {self.file}")
        near = {line for number in marked for line in range(number - before, number + after + 1)}
        return replace(
            self, shown=tuple(n for n in self.shown if n in near or n == self.shown[0]), marked=tuple(marked)
        )

    def _rows(self, lines: list[str]) -> Iterator[tuple[int | None, str]]:
        for number in self.shown:
            if number != self.shown[0] and number - 1 not in self.shown:
                yield None, "..."
            yield number, lines[number - 1]

    def __repr__(self) -> str:
        rows = [f"{number or '':>5} {line}" for number, line in self._rows(self.text.split("\n"))]
        return "\n".join([self.file, *rows])

    def _repr_html_(self) -> str:
        from pygments import highlight
        from pygments.formatters import HtmlFormatter
        from pygments.lexers import PythonLexer

        coloured = highlight(
            self.text, PythonLexer(stripnl=False), HtmlFormatter(nowrap=True, noclasses=True)
        )
        first = self.text.split("\n")[self.shown[0] - 1]
        indent = first.removesuffix(first.lstrip())
        # The highlighter may have put the indentation inside a tag.
        lines = re.sub(rf"(?m)^((?:<[^<>]*>)*){indent}", r"\1", coloured).split("\n")
        # Code hosts strip styles, so each row also has a real line break, and a highlight has a text mark.
        rows = [
            f'<span style="{"background:#fff2b3" if number in self.marked else ""}">'
            f'<span style="color:#666;user-select:none">{number or "":>5}'
            f"{'&gt;' if number in self.marked else ' '} </span>{line}</span>\n"
            for number, line in self._rows(lines)
        ]
        return without_math(
            f"<code>{html.escape(self.file)}</code>"
            '<pre style="background:#f8f8f8;color:#222;padding:.5em 0;overflow-x:auto;white-space:pre">'
            f"{''.join(rows)}</pre>"
        )


def find(name: str, file: str | None = None, folder: Folder = None) -> Listing:
    """Return the source of a function or a class, with its true line numbers.

    Args:
        name: such as "Tracer.trace".
        file: a path within `folder`. By default, the file of the FX flag, or that of compile_wrapper.
        folder: a package's folder. By default, the installed torch's.

    Example:
        fxlab.source.find("Tracer.trace").focus("is_fx_tracing")
    """
    file = file or HOMES.get(name, FLAG_HOME)
    root = _torch_folder(folder)
    label = f"{root.name}/{file}"
    with file_errors(f"cannot read {label}"):
        text = (root / file).read_text(encoding="utf-8")
    found = {
        ".".join(scope): node for node, scope, _ in _walk(ast.parse(text)) if isinstance(node, Definition)
    }
    matches = [name] if name in found else [qualname for qualname in found if qualname.endswith(f".{name}")]
    if len(matches) != 1:
        close = matches or difflib.get_close_matches(name, found)
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
        raise FxlabError(f"{label} has {'several' if matches else 'no'} {name}{hint}")
    node: Any = found[matches[0]]
    return Listing(label, text, tuple(range(node.lineno, node.end_lineno + 1)))


def own_file(file: str) -> Listing:
    """A whole file of fxlab itself."""
    return replace(whole(PACKAGE / file), file=f"fxlab/{file}")


def whole(path: Path) -> Listing:
    text = path.read_text(encoding="utf-8")
    return Listing(f"{path.parent.name}/{path.name}", text, tuple(range(1, text.count("\n") + 1)))


def summary_of(file: str) -> str:
    """The first line of the docstring of one of fxlab's files."""
    return (ast.get_docstring(ast.parse(own_file(file).text)) or "").partition("\n")[0]


def flag_uses(folder: Folder = None) -> list[dict[str, Any]]:
    """List every place that reads or writes the FX flag, or calls is_fx_tracing or is_fx_symbolic_tracing.

    Args:
        folder: the folder of a torch package. By default, the installed one's.

    Example:
        [use["function"] for use in fxlab.source.flag_uses() if use["role"] == "writes"]
    """
    root, uses = _torch_folder(folder), []
    for path in root.rglob("*.py"):
        text = path.read_text(encoding="utf-8", errors="replace")
        if "is_fx_" not in text:
            continue
        for node, scope, parent in _walk(ast.parse(text)):
            if role := _flag_role(node, parent):
                uses.append(
                    {
                        "role": role,
                        "file": path.relative_to(root).as_posix(),
                        "line": node.lineno,
                        "function": ".".join(scope[-2:]) or "(module)",
                        "code": text.split("\n")[node.lineno - 1].strip(),
                    }
                )
    return sorted(
        uses, key=lambda use: (["writes", "reads", "asks"].index(use["role"]), use["file"], use["line"])
    )


def _flag_role(node: ast.AST, parent: ast.AST | None) -> str | None:
    if isinstance(node, ast.Call):
        return FLAG_FUNCTIONS.get(_name(node.func))
    if _name(node) not in FLAG_NAMES:
        return None
    # To set an attribute of the threading.local is to write the flag.
    target: Any = parent if isinstance(parent, ast.Attribute) else node
    return "writes" if isinstance(target.ctx, ast.Store) else "reads"


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def _walk(node: ast.AST, scope: tuple[str, ...] = (), parent: ast.AST | None = None) -> Iterator[Any]:
    """Each node, with the names of the definitions that it is or lies in, and with its parent."""
    if isinstance(node, Definition):
        scope += (node.name,)
    yield node, scope, parent
    for child in ast.iter_child_nodes(node):
        yield from _walk(child, scope, node)


def _torch_folder(folder: Folder) -> Path:
    if folder is not None:
        return Path(folder)
    spec = importlib.util.find_spec("torch")  # finds it without the seconds that importing takes
    if spec is None or spec.origin is None:
        raise FxlabError("torch is not installed in this Python")
    return Path(spec.origin).parent


def diff_of(diff: str, *functions: str) -> str:
    """The parts of the guard's `diff` that change these `functions`: diff_of(text, "Tracer.trace")."""
    parts = re.split(r"(?m)^(?=--- |# )", diff)
    return "".join(part for part in parts if part.partition("\n")[0].endswith(functions))
