"""Outcomes as a grid."""

from __future__ import annotations

from collections import Counter, defaultdict

from matplotlib.patches import Rectangle

from ..results import Results
from .drawable import require_results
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
    most = MOST_COLUMNS // 3 if is_narrow() else MOST_COLUMNS
    if len({result[columns] for result in results}) > max(most, len({r[rows] for r in results})):
        rows, columns = columns, rows
    cells = defaultdict(list)
    for result in results:
        cells[str(result[rows]), str(result[columns])].append(result)
    row_names, column_names = (list(dict.fromkeys(key[side] for key in cells)) for side in (0, 1))
    shown = {}
    for key, found in cells.items():
        failures = Counter(
            "bug" if result.get("remedy_raised") else result.outcome
            for result in found
            if result.outcome != "ok"
        )
        outcome, count = failures.most_common(1)[0] if failures else ("ok", len(found))
        label = SHORT.get(outcome, outcome) + "*" * (outcome == "ok" and any(r.get("waited") for r in found))
        shown[key] = outcome, label, f"\n{count}/{len(found)}" * (len(found) > 1)
    used = {label for _, label, _ in shown.values()}
    legend = ". ".join(meaning for label, meaning in MEANINGS.items() if label in used)
    if is_narrow() and len(column_names) > 3:
        letters = {label: LETTERS.get(label, label[0].upper()) for label in sorted(used)}
        legend = f"{', '.join(f'{letter} {label}' for label, letter in letters.items())}. {legend}"
        shown = {key: (outcome, letters[label], "") for key, (outcome, label, _) in shown.items()}
    alt = ""
    for name in row_names:
        failed = [
            f"{column} {cell[0]}" for (row, column), cell in shown.items() if row == name and cell[0] != "ok"
        ]
        alt += f"{name}: {', '.join(failed) or 'all ok'}. "
    width = max(6.5, max(map(len, row_names)) / 11 + 0.6 + 0.6 * len(column_names))
    heads = 0.3 + max(map(len, column_names)) * (0.075 if is_narrow() else 0.05)
    height = heads + (0.24 if is_narrow() else 0.3) * len(row_names)
    plot = new_plot(title, f"{legend}\n{results.provenance}.", alt, min(width, 11), height)
    axes = plot.subplots()
    for (row, column), (outcome, label, count_text) in shown.items():
        x, y = column_names.index(column), row_names.index(row)
        edge = PALE if outcome == "unavailable" else "none"
        axes.add_patch(
            Rectangle((x - 0.47, y - 0.44), 0.94, 0.88, facecolor=OUTCOME_COLOURS[outcome], edgecolor=edge)
        )
        ink = "white" if outcome in ("crash", "killed", "bug") else "black"
        axes.text(x, y, label + count_text, ha="center", va="center", fontsize=8.5, color=ink)
    axes.set(xlim=(-0.5, len(column_names) - 0.5), ylim=(len(row_names) - 0.5, -0.5))
    axes.xaxis.tick_top()
    axes.set_xticks(
        range(len(column_names)),
        map(literal, column_names),
        rotation=90 if is_narrow() else 40,
        ha="left",
        va="center" if is_narrow() else "bottom",
        rotation_mode="anchor",
    )
    axes.set_yticks(range(len(row_names)), map(literal, row_names))
    axes.tick_params(length=0, labelsize=8 if is_narrow() else 9)
    axes.spines[:].set_visible(False)
    return plot
