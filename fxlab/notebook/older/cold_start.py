"""Imported as fxlab.plots.cold_start: tokens done against time, with compiles and deaths."""

from __future__ import annotations

import math
import textwrap
from typing import Any

from fxlab.errors import FxlabError
from fxlab.plots.drawable import require_results
from fxlab.plots.speed import shade_compiles, wrapper_of
from fxlab.plots.style import BLUE, GREY, ORANGE, RED, Plot, is_narrow, literal, new_plot, responsive, tidy
from fxlab.results import Result, Results


@responsive
def tokens_done(results: Results, title: str) -> Plot:
    require_results(results, "fxlab.bench", "workload", "arm", "outcome")
    if not any(result.get("batch_ends") for result in results):
        raise FxlabError("these results do not say when each batch ended")
    columns = min(2 if is_narrow() else 3, len(results))
    rows = math.ceil(len(results) / columns)
    source = (
        "The slope is Ktok/s. Grey: compiling. Cross: a thread dies. Triangle: attention first runs unfused. "
        f"Dashed: the guard. The clock stops while other arms take their turns.\n"
        f"{results.provenance}{wrapper_of(results)}."
    )
    plot = new_plot(title, source, " ".join(f"{r.arm}: {_fate(r)}." for r in results), 8.6, 0.4 + 1.35 * rows)
    panels = plot.subplots(rows, columns, squeeze=False, sharex=True, sharey=True).flatten()
    for index, (axes, result) in enumerate(zip(panels, results, strict=False)):
        for guarded in results.where(arm="guard")[:1]:
            axes.plot(*_curve(guarded), "--", color=GREY, linewidth=1)
        _draw(axes, result)
        heading = textwrap.fill(result.arm, 24 if is_narrow() else 40)
        axes.set_title(literal(f"{heading}\n{_fate(result)}"), loc="left", fontsize=8.5)
        is_lowest = index + columns >= len(results)
        tidy(axes, xlabel="seconds" * is_lowest, ylabel="Ktok done" * (index % columns == 0))
        axes.tick_params(labelbottom=is_lowest)
    for spare in panels[len(results) :]:
        spare.set_visible(False)
    return plot


def _fate(result: Result) -> str:
    if result.outcome == "crash" and result.get("survivors") is not None:
        return f"{result.workers - result.survivors} of {result.workers} threads died"
    return result.outcome if result.ktok_s is None else f"{result.ktok_s:.3g} Ktok/s"


def _curve(result: Result) -> tuple[list[float], list[float]]:
    ends = sorted(end for own in result.get("batch_ends", []) for end in own)
    times = [0.0, *ends]
    return times, [count * result.tokens_per_batch / 1000 for count in range(len(times))]


def _draw(axes: Any, result: Result) -> None:
    times, done = _curve(result)
    axes.step(times, done, where="post", color=RED if result.outcome == "crash" else BLUE, linewidth=1.6)
    # The timeline's clock runs on between turns.
    events = [{**event, "t": min(event["t"], times[-1] or event["t"])} for event in result.timeline]
    shade_compiles(axes, events)
    for event in events:
        if event["kind"] == "error" or event["what"] == "runs unfused":
            marker, colour = ("X", RED) if event["kind"] == "error" else ("v", ORANGE)
            height = done[sum(time <= event["t"] for time in times[1:])]
            axes.plot(event["t"], height, marker, color=colour, markersize=8, clip_on=False, zorder=5)
