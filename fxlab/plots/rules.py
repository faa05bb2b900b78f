"""How often random schedules break each rule, without the guard and with it."""

from __future__ import annotations

import numpy

from ..results import Results
from .style import BLUE, RED, Plot, is_narrow, name_rows, new_plot, responsive

RULES = (
    "crash or hang",
    "stale graph",
    "wrong gradient",
    "repeated draw",
    "lost setting",
    "not plain torch's",
)
ARMS = {"none": ("plain torch", RED, -0.19), "guard": ("guarded", BLUE, 0.19)}


@responsive
def failures_by_rule(results: Results, title: str) -> Plot:
    """Draw a pair of bars for each rule, from the `results` of the schedules, under a `title`."""
    releases = " and ".join(sorted({result.torch for result in results}))
    plot = new_plot(
        title, f"Torch {releases} together. {results.provenance}.", "", 8, 3.2 + 0.6 * is_narrow()
    )
    axes = plot.subplots()
    for remedy, (name, colour, shift) in ARMS.items():
        runs = results.where(remedy=remedy)
        total = sum(run.schedules for run in runs)
        broken = [failure["rule"] for run in runs for failure in run.failed]
        counts = {rule: broken.count(number) for number, rule in enumerate(RULES, 1)}
        rows, shares = numpy.arange(len(RULES)) + shift, [100 * count / total for count in counts.values()]
        bars = axes.barh(rows, shares, 0.36, color=colour, label=f"{name}, {total:,} schedules")
        axes.bar_label(bars, fmt="{:.2g}%", padding=3, fontsize=8.5, color=colour)
        plot.alt += f" Of {total} schedules, {name}: {counts}."
    axes.legend(loc="lower right", fontsize=8, frameon=False)
    names = [f"{number}. {rule}" for number, rule in enumerate(RULES, 1)]
    name_rows(axes, names, xmargin=0.12, xlabel="schedules that broke the rule (%)")
    return plot
