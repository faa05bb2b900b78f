"""Pictures of the smaller studies: the mask, crash rates and the sweep."""

from __future__ import annotations

from collections import Counter
from typing import Any

from matplotlib.colors import ListedColormap

from ..intervals import rate_interval
from ..results import Results
from .drawable import split
from .style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    OUTCOME_COLOURS,
    PURPLE,
    RED,
    SKY,
    Plot,
    add_legend,
    is_narrow,
    name_rows,
    new_plot,
    responsive,
    tidy,
    wrapped,
)

TASKS = ("warm call", "module call", "block mask", "random draw")
PART_COLOURS = {"dynamo": BLUE, "AOTAutograd": PURPLE, "FX": GREY, "Inductor": GREEN}
STOP_COLOURS = PART_COLOURS | OUTCOME_COLOURS


@responsive
def mask(results: Results, title: str) -> Plot:
    found = results[0]
    plot = new_plot(
        title,
        "Dark: the query sees the key.",
        "A staircase over the context, then a diagonal of blocks.",
        7,
        2.6,
    )
    axes = plot.subplots()
    axes.imshow(found.mask, cmap=ListedColormap(["#F2F2F2", BLUE]), interpolation="nearest")
    axes.axvline(found.context - 0.5, color=ORANGE)
    tidy(axes, xlabel="key: the context, then the draft", ylabel="query")
    return plot


@responsive
def crash_rates(results: Results, title: str) -> Plot:
    """k of n for each arm, with a 95% interval."""
    arms = split(results, "arm")
    plot = new_plot(
        title, f"Lines: 95% Wilson intervals. {results.provenance}.", "", 8, 0.7 + 0.32 * len(arms)
    )
    axes = plot.subplots()
    for row, (arm, found) in enumerate(arms.items()):
        outcomes = Counter(result.outcome for result in found)
        crashes, runs = outcomes["crash"], len(found)
        axes.plot(rate_interval(crashes, runs), [row, row], color=GREY, linewidth=1.2)
        axes.plot(crashes / runs, row, "X" if crashes else "o", color=RED if crashes else SKY, markersize=9)
        others = "".join(
            f", {n} {outcome}" for outcome, n in outcomes.items() if outcome not in ("ok", "crash")
        )
        axes.text(1.05, row, wrapped(f"{crashes} of {runs}{others}"), va="center", fontsize=8.5)
        plot.alt += f" {arm}: {crashes} of {runs} crashed{others}."
    axes.set_xticks([0, 0.5, 1], ["0", "50%", "100%"])
    name_rows(axes, arms, xlim=(-0.03, 1.03), xlabel="runs in which a thread died")
    return plot


@responsive
def sweep(results: Results, title: str) -> Plot:
    """A panel for each remedy, and a column for each function in which the compile was paused."""
    plot = new_plot(title, f"{results.provenance}.", "", 9, 0.5 + 0.6 * is_narrow() + 1.7 * len(results))
    panels = plot.subplots(len(results), squeeze=False)[:, 0]
    seen = list(PART_COLOURS)
    for axes, result in zip(panels, results, strict=True):
        pauses = len(result.stops)
        _strip(axes, -0.9, 0.4, result.stops, "part")
        for row, task in enumerate(TASKS):
            seen += _strip(axes, row - 0.4, 0.8, result.stops, task)
        axes.set_yticks([-0.7, *range(len(TASKS))], ["paused in", *TASKS])
        axes.set_title(f"{result.remedy}: {pauses} pauses", loc="left", fontsize=9.5)
        tidy(axes, xlim=(-0.5, pauses), ylim=(len(TASKS) - 0.5, -1))
        plot.alt += f"{result.remedy}: {result.outcome} over {pauses} stops. {result.detail}. "
    panels[-1].set_xlabel("functions, in order of first entry")
    for name in dict.fromkeys(seen):
        panels[0].plot([], color=STOP_COLOURS[name], linewidth=3 if name in PART_COLOURS else 9, label=name)
    add_legend(panels[0])
    return plot


def _strip(axes: Any, bottom: float, height: float, stops: list[dict[str, str]], key: str) -> list[str]:
    """Draw the value of `key` at each stop, and return the values.

    They are one collection, since thousands of separate bars take a minute to draw.
    """
    names = [stop[key] for stop in stops]
    spans = [(x - 0.5, 1) for x in range(len(names))]
    axes.broken_barh(spans, (bottom, height), facecolors=[STOP_COLOURS[name] for name in names])
    return names
