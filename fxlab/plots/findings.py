"""Pictures of the smaller studies: the mask, crash rates and the sweep."""

from __future__ import annotations

from typing import Any

from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D

from ..intervals import rate_interval
from ..results import Results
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
    new_plot,
    responsive,
    tidy,
    wrapped,
)

TASKS = ("warm call", "module call", "block mask", "random draw")
PART_COLOURS = {"dynamo": BLUE, "AOTAutograd": PURPLE, "FX": GREY, "Inductor": GREEN}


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
    arms = list(dict.fromkeys(result.arm for result in results))
    plot = new_plot(
        title, f"Lines: 95% Wilson intervals. {results.provenance}.", "", 8, 0.7 + 0.32 * len(arms)
    )
    axes = plot.subplots()
    for row, arm in enumerate(arms):
        outcomes = [result.outcome for result in results.where(arm=arm)]
        crashes, runs = outcomes.count("crash"), len(outcomes)
        axes.plot(rate_interval(crashes, runs), [row, row], color=GREY, linewidth=1.2)
        axes.plot(crashes / runs, row, "X" if crashes else "o", color=RED if crashes else SKY, markersize=9)
        others = "".join(
            f", {outcomes.count(o)} {o}" for o in dict.fromkeys(outcomes) if o not in ("ok", "crash")
        )
        axes.text(1.05, row, wrapped(f"{crashes} of {runs}{others}"), va="center", fontsize=8.5)
        plot.alt += f" {arm}: {crashes} of {runs} crashed{others}."
    axes.set_yticks(range(len(arms)), map(wrapped, arms))
    axes.set_xticks([0, 0.5, 1], ["0", "50%", "100%"])
    tidy(axes, xlim=(-0.03, 1.03), ylim=(len(arms) - 0.5, -0.5), xlabel="runs in which a thread died")
    return plot


@responsive
def sweep(results: Results, title: str) -> Plot:
    """A panel for each remedy, and a column for each function in which the compile was paused."""
    alt = " ".join(
        f"{result.remedy}: {result.outcome} over {len(result.stops)} stops. {result.detail}."
        for result in results
    )
    plot = new_plot(title, f"{results.provenance}.", alt, 9, 0.5 + 0.6 * is_narrow() + 1.7 * len(results))
    panels = plot.subplots(len(results), squeeze=False)[:, 0]
    seen = {}
    for axes, result in zip(panels, results, strict=True):
        _strip(axes, -0.9, 0.4, [PART_COLOURS[stop["part"]] for stop in result.stops])
        for row, task in enumerate(TASKS):
            outcomes = [stop[task] for stop in result.stops]
            _strip(axes, row - 0.4, 0.8, [OUTCOME_COLOURS[outcome] for outcome in outcomes])
            seen.update({outcome: OUTCOME_COLOURS[outcome] for outcome in outcomes})
        axes.set_yticks([-0.7, *range(len(TASKS))], ["paused in", *TASKS])
        axes.set_title(f"{result.remedy}: {len(result.stops)} pauses", loc="left", fontsize=9.5)
        tidy(axes, xlim=(-0.5, len(result.stops)), ylim=(len(TASKS) - 0.5, -1))
    panels[-1].set_xlabel("functions, in order of first entry")
    keys = {**PART_COLOURS, **seen}
    handles = [
        Line2D([], [], color=colour, linewidth=3 if name in PART_COLOURS else 9)
        for name, colour in keys.items()
    ]
    add_legend(handles, list(keys), panels[0])
    return plot


def _strip(axes: Any, bottom: float, height: float, colours: list[str]) -> None:
    """One collection, since thousands of separate bars take a minute to draw."""
    axes.broken_barh([(x - 0.5, 1) for x in range(len(colours))], (bottom, height), facecolors=colours)
