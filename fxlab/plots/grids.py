"""Outcomes as a grid."""

from __future__ import annotations

import statistics

from ..results import Results
from .drawable import require_results, split
from .style import OUTCOME_COLOURS, PALE, Plot, is_narrow, literal, new_plot, responsive

MOST_COLUMNS = 15
SHORT = {"uncompiled": "eager", "unavailable": "n/a"}
LETTERS = {"ok": "✓", "ok*": "*", "n/a": "-"}  # for a phone; the rest go by their first letters
MEANINGS = {
    "eager": "eager: right values, silently uncompiled",
    "n/a": "n/a: needs other hardware or another torch",
    "invalid": "invalid: the test does not apply, and proves nothing",
    "hang": "hang: it timed out; every thread's stack is in the result's tracebacks",
    "bug": "bug: the remedy itself raised; see its traceback",
    "ok*": "ok*: right, but the second thread had to wait for the first",
}


@responsive
def grid(results: Results, title: str = "Outcomes", rows: str = "remedy", columns: str = "hazard") -> Plot:
    """Draw outcomes as a grid. A cell with several results shows the commonest failure.

    Args:
        results: as fxlab.matrix returns them.
        title: the figure's title.
        rows, columns: the two keys of a result that choose its cell.

    Example:
        fxlab.plots.grid(fxlab.matrix(remedies=["none", "guard"]))
    """
    require_results(results, "fxlab.matrix", rows, columns, "outcome")
    narrow = is_narrow()
    if len(split(results, columns)) > max(
        MOST_COLUMNS // 3 if narrow else MOST_COLUMNS, len(split(results, rows))
    ):
        rows, columns = columns, rows
    by_row, column_names = split(results, rows), list(split(results, columns))
    cells, alt = {}, ""
    for y, (name, in_row) in enumerate(by_row.items()):
        failed = []
        for column, found in split(in_row, columns).items():
            outcome, _, _ = cells[column_names.index(column), y] = _cell(found)
            if outcome != "ok":
                failed.append(f"{column} {outcome}")
        alt += f"{name}: {', '.join(failed) or 'all ok'}. "
    letters = {label: LETTERS.get(label, label[0].upper()) for _, label, _ in cells.values()}
    legend = ". ".join(meaning for label, meaning in MEANINGS.items() if label in letters)
    if by_letter := narrow and len(column_names) > 3:
        legend = ", ".join(f"{letters[label]} {label}" for label in sorted(letters)) + f". {legend}"
    width = max(6.5, max(map(len, by_row)) / 11 + 0.6 + 0.6 * len(column_names))
    heads = 0.3 + max(map(len, column_names)) * (0.075 if narrow else 0.05)
    height = heads + (0.24 if narrow else 0.3) * len(by_row)
    plot = new_plot(title, f"{legend}\n{results.provenance}.", alt, min(width, 11), height)
    axes = plot.subplots()
    for (x, y), (outcome, label, count) in cells.items():
        edge = PALE if outcome == "unavailable" else "none"
        axes.bar(x, 0.88, 0.94, y - 0.44, color=OUTCOME_COLOURS[outcome], edgecolor=edge)
        ink = "white" if outcome in ("crash", "killed", "bug") else "black"
        text = letters[label] if by_letter else label + count
        axes.text(x, y, text, ha="center", va="center", fontsize=8.5, color=ink)
    axes.set(xlim=(-0.5, len(column_names) - 0.5), ylim=(len(by_row) - 0.5, -0.5), frame_on=False)
    axes.xaxis.tick_top()
    axes.set_xticks(
        range(len(column_names)),
        map(literal, column_names),
        rotation=90 if narrow else 40,
        ha="left",
        va="center" if narrow else "bottom",
        rotation_mode="anchor",
    )
    axes.set_yticks(range(len(by_row)), map(literal, by_row))
    axes.tick_params(length=0, labelsize=8 if narrow else 9)
    return plot


def _cell(found: Results) -> tuple[str, str, str]:
    """The outcome that colours a cell, its label, and a line that counts it if there are several results."""
    outcomes = ["bug" if result.get("remedy_raised") else result.outcome for result in found]
    outcome = statistics.mode([each for each in outcomes if each != "ok"] or outcomes)
    label = SHORT.get(outcome, outcome)
    if outcome == "ok" and any(result.get("waited") for result in found):
        label = "ok*"
    return outcome, label, f"\n{outcomes.count(outcome)}/{len(found)}" * (len(found) > 1)
