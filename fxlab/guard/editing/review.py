"""What the guard has changed, as text to review: a table of sizes, and then each owner's diff."""

import difflib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from .edits import PACKAGE, Edit, Edits, edits_of, owners
from .functions import Function

HEADING = "# | patch or service           | lines added | lines to read | functions that it rewrites |"


def describe() -> str:
    """Return the table and the diffs, or nothing if the guard has changed nothing."""
    table, sections = [HEADING], []
    files = set()
    for name, edits in owners.copy().items():
        if not name.startswith(f"{PACKAGE}."):
            continue
        title = name.split(".", PACKAGE.count(".") + 2)[-1].removesuffix(".apply")
        lines = list(_changes(edits, title))
        added = sum(line.startswith("+ ") for line in lines)
        rewritten = dict.fromkeys(edit.place.name for edit in edits.made if isinstance(edit.place, Function))
        uses = _with_its_services(sys.modules.get(name) or sys.modules[name.rpartition(".")[0]], set())
        files |= uses
        table.append(f"# | {title:<26} | {added:>11} | {_length(uses):>13} | {', '.join(rewritten)} |")
        sections += ["#", f"# ======== {title} ========", *lines]
    machinery = _length(set(Path(__file__).parent.glob("*.py")))
    table.append(
        "# Lines are added to torch's and Python's functions. Lines to read are its file and its services'."
    )
    table.append(
        f"# In all there are {_length(files)} lines to read, and {machinery} more that make and undo edits."
    )
    return "".join(f"{line}\n" for line in table + sections) if files else ""


def _with_its_services(module: ModuleType, files: set[Path]) -> set[Path]:
    files.add(Path(str(module.__file__)))
    for used in filter(None, map(inspect.getmodule, list(vars(module).values()))):
        if used.__name__.startswith(f"{PACKAGE}.services.") and Path(str(used.__file__)) not in files:
            _with_its_services(used, files)
    return files


def _length(files: set[Path]) -> int:
    return sum(file.read_bytes().count(b"\n") for file in files)


def _changes(edits: Edits, title: str) -> Iterator[str]:
    for change in dict.fromkeys(edits.described):
        yield f"# {title}: {change}"
    for edit in edits.made:
        if isinstance(edit.place, Function):
            yield from _diff(edit.place, edit, title)
        else:
            yield f"# {title}: sets {edit.place.holder.__name__}.{edit.place.name}"


def _diff(function: Function, edit: Edit, title: str) -> Iterator[str]:
    """Like `diff -w`: a line that has only moved into a block counts as unchanged."""
    changes = [each.change for each in edits_of(function)]
    earlier = changes[: changes.index(edit.change)]
    old = function.text(earlier).splitlines()
    new = function.text([*earlier, edit.change]).splitlines()
    name = f"{function.module.__name__}.{function.name}"
    file = str(function.module.__file__).rpartition("site-packages/")[2]
    separator = [f"--- {name}", f"+++ {name}\t{title}", f"@@ {file}, line {function.line} @@"]
    matcher = difflib.SequenceMatcher(None, [*map(str.strip, old)], [*map(str.strip, new)], autojunk=False)
    for hunk in matcher.get_grouped_opcodes(1):
        yield from separator
        separator = ["  ..."]
        for kind, old_start, old_end, new_start, new_end in hunk:
            if kind != "equal":
                # A removed line is indented as it would be in the new code, to line up with its neighbours.
                shift = _indent(new[new_start - 1]) - _indent(old[old_start - 1]) if old_start else 0
                yield from (f"- {' ' * shift}{line}" for line in old[old_start:old_end])
            yield from (("  " if kind == "equal" else "+ ") + line for line in new[new_start:new_end])


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
