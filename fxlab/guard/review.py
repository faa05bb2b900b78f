"""What the patches have changed, as text to review: a table, and then each patch's diff."""

import ast
import difflib
import pickle
from collections.abc import Iterator, Mapping

from .edits import Edits, Rewrite


def describe(patches: Mapping[str, Edits]) -> str:
    """Return the table and the diffs of these `patches`, or nothing if they have changed nothing."""
    table, sections = [], []
    for patch, edits in patches.items():
        diff = [line for change in edits.rewritten for line in _diff(change, patch)]
        others = [f"# {patch}: {change}" for change in dict.fromkeys(edits.described)]
        if diff or others:
            count = sum(line.startswith("+ ") for line in diff)
            functions = ", ".join(dict.fromkeys(change.name for change in edits.rewritten))
            table.append(f"# | {patch:<18} | {count:>9} | {functions} |")
            sections += ["#", f"# ======== {patch} ========", *others, *diff]
    heading = [f"# | {'patch':<18} | new lines | functions that it rewrites |"] if table else []
    return "".join(f"{line}\n" for line in heading + table + sections)


def _diff(change: Rewrite, patch: str) -> Iterator[str]:
    """Like `diff -w`: a line that has only moved into a block counts as unchanged. Comments are left out."""
    name = f"{change.module.__name__}.{change.name}"
    file = change.module.__file__.rpartition("site-packages/")[2]
    yield f"--- {name}"
    yield f"+++ {name}\t{patch}"
    yield f"@@ {file}, line {change.after.lineno} @@"
    old, new = (ast.unparse(tree).splitlines() for tree in (pickle.loads(change.before), change.after))
    matcher = difflib.SequenceMatcher(None, [*map(str.strip, old)], [*map(str.strip, new)], autojunk=False)
    for number, hunk in enumerate(matcher.get_grouped_opcodes(1)):
        if number:
            yield "  ..."
        for kind, old_start, old_end, new_start, new_end in hunk:
            if kind != "equal":
                # A removed line is indented as it would be in the new code, to line up with its neighbours.
                shift = _indent(new[new_start - 1]) - _indent(old[old_start - 1]) if old_start else 0
                yield from (f"- {' ' * shift}{line}" for line in old[old_start:old_end])
            yield from (("  " if kind == "equal" else "+ ") + line for line in new[new_start:new_end])


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
