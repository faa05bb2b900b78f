"""Rows of results as a plain table."""

import re
from collections.abc import Iterable
from typing import Any

import pandas
from IPython.display import HTML

from ..results.showing import without_math


def table(rows: Iterable[dict[str, Any]], *columns: str) -> HTML:
    """Show these `columns` of the `rows`, or all of them, with long text kept whole."""
    found = list(rows)
    names = columns or tuple(dict.fromkeys(key for row in found for key in row))
    frame = pandas.DataFrame([[_cell(row.get(name)) for name in names] for row in found], columns=names)
    markup = re.sub("<(t[dh])>", r'<\1 style="text-align:left">', frame.to_html(index=False, border=0))
    return HTML(without_math(markup))


def _cell(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
