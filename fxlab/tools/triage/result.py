"""The result, and its views. A log is untrusted, so its text stays text in each of them."""

import csv
import html
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, fields
from typing import Any

from ...results import spreadsheet_safe
from ...results.showing import without_math
from .judge import Finding

_CAVEAT = "Silent races leave no traceback, so a log cannot rule one out."
_NO_TRACEBACK = (
    "no failure found. If the job died with no traceback, run it again with `python -X faulthandler`, "
    "which prints one on a segfault."
)
_MOST_NAMED = 8


class Triage(list[Finding]):
    """The findings of some logs. `unread` lists the files that could not be read to the end."""

    def __init__(self, files: list[str]) -> None:
        self.files = files
        self.problems: list[str] = []
        self.unread: list[str] = []

    def __bool__(self) -> bool:
        """False only for logs that were read to the end and hold no failure."""
        return bool(len(self) or self.unread)

    def records(self) -> list[dict[str, Any]]:
        return [
            {**asdict(each), "hazards": list(each.hazards), "evidence": list(each.evidence)} for each in self
        ]

    def to_csv(self) -> str:
        table = io.StringIO()
        writer = csv.writer(table, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(column.name for column in fields(Finding))
        writer.writerows(map(_csv_cell, record.values()) for record in self.records())
        return table.getvalue()

    def report(self) -> str:
        """The readable output, without the problems."""
        lines = [line for group in self._groups() for line in _describe(group)]
        return "\n".join(map(printable, lines + self._summary()))

    def __repr__(self) -> str:
        return "\n".join([self.report(), *(f"problem: {printable(problem)}" for problem in self.problems)])

    def _repr_html_(self) -> str:
        return without_math(f'<pre style="white-space:pre-wrap">{html.escape(repr(self))}</pre>')

    def _groups(self) -> list[list[Finding]]:
        groups: dict[tuple[str, ...], list[Finding]] = {}
        for each in self:
            frames = [quote.partition(": ")[2] for quote in each.evidence[: -1 if each.error else None]]
            # A known failure's reason says more than its message, which other threads may have torn.
            error = re.sub(r"0x[0-9a-f]+|\d+", "0", each.error) if each.verdict == "unknown" else ""
            groups.setdefault((each.file, each.reason, error, *each.hazards, *frames), []).append(each)
        return list(groups.values())

    def _summary(self) -> list[str]:
        eventful = {each.file for each in self}.union(self.unread)
        lines = [f"{file}: {_NO_TRACEBACK}" for file in self.files if file not in eventful]
        counts = Counter(each.verdict for each in self)
        if counts:
            tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
            lines.append(f"{len(self)} {'failure' if len(self) == 1 else 'failures'}: {tally}.")
        return [*lines, _CAVEAT] if lines and "thread-bug" not in counts else lines


def printable(text: str) -> str:
    """Spell out control and direction characters, which a terminal would obey."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(list(names)[:_MOST_NAMED]) + more


def _describe(group: list[Finding]) -> list[str]:
    """The lines for findings that are all alike."""
    first, is_repeated = group[0], len(group) > 1
    details = [
        ("threads", _some({each.thread: None for each in group if each.thread})),
        ("lines", _some([str(each.line) for each in group if is_repeated])),
        ("hazards", _some(first.hazards)),
        ("why", first.reason),
        *itertools.zip_longest(["evidence"], first.evidence, fillvalue=""),
        ("next", first.advice),
    ]
    headline = f"{first.file}:{first.line}: {first.verdict}" + f", {len(group)} times" * is_repeated
    return [headline, *(f"  {label:<10}{value}" for label, value in details if value), ""]


def _csv_cell(value: str | int | list[str] | None) -> object:
    if isinstance(value, int):
        return value
    return spreadsheet_safe(printable(" | ".join(value) if isinstance(value, list) else value or ""))
