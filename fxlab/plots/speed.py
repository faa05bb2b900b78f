"""Ktok/s: by remedy and over time; and training losses."""

from __future__ import annotations

import statistics
from collections import Counter
from typing import Any

import numpy

from ..intervals import speed_ratio
from ..results import Result, Results
from .drawable import require_results
from .style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PALE,
    PURPLE,
    RED,
    SKY,
    YELLOW,
    Plot,
    add_legend,
    is_narrow,
    literal,
    new_plot,
    responsive,
    tidy,
    wrapped,
)

THREAD_STYLES = ((BLUE, "-"), (ORANGE, "--"), (GREEN, ":"), (PURPLE, "-."))


def slices(results: Results) -> list[float]:
    return [
        rate
        for result in results
        for rate in result.get("slice_ktok_s") or [result.ktok_s]
        if rate is not None
    ]


def _span(results: Results, key: str) -> str:
    values = sorted({result[key] for result in results if result.get(key) is not None})
    return "-" if not values else str(values[0]) if len(values) == 1 else f"{values[0]}-{values[-1]}"


@responsive
def throughput(results: Results, title: str = "Steady-state throughput", baseline: str | None = None) -> Plot:
    """Draw a bar for each remedy's speed, and a dot for each timed slice. A failed run says why it has none.

    Args:
        results: as fxlab.bench returns them.
        title: the figure's title.
        baseline: the run that ratios are against. By default, the guard's.

    Example:
        fxlab.plots.throughput(fxlab.bench(["guard", "eager"]))
    """
    require_results(results, "fxlab.bench", "workload", "remedy", "outcome", "ktok_s")
    key = "arm" if all("arm" in result for result in results) else "remedy"
    arms = {name: results.where(**{key: name}) for name in dict.fromkeys(result[key] for result in results)}
    baseline = baseline or next(
        (name for name, runs in arms.items() if key == "arm" and name.startswith("guard") and slices(runs)),
        None,
    )
    source = "Each dot is one timed slice, and a bar is their median. "
    if "uncompiled" in results.outcomes():
        source += "Yellow: some calls silently ran uncompiled. "
    if baseline:
        source += f"A ratio is the median, over the rounds, against '{baseline}' in the same round."
    source += f"\nWorkload: {results[0].workload}. {results.provenance}."
    headings = ["Ktok/s", "ratio", "graphs", "eager\ncalls", "threads\nalive"][: 2 if is_narrow() else None]
    lines = max(wrapped(name).count("\n") + 1 for name in arms)
    plot = new_plot(title, source, "", 9, 1.0 + max(0.34, 0.17 * lines) * len(arms))
    axes, numbers = plot.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    top = max(slices(results), default=1.0)
    for row, (name, runs) in enumerate(arms.items()):
        rates = slices(runs)
        ratio = speed_ratio(results, name, baseline) if baseline else None
        speed = statistics.median(rates) if rates else 0
        failed = _draw_bar(axes, row, runs, speed, top)
        median = f"{speed:,.{0 if speed >= 100 else 1}f}" if rates else "-"
        cells = [median, f"{ratio.median:.2f}" if ratio and ratio.pairs else "-"]
        cells += [_span(runs, count) for count in ("compiles", "eager_calls", "survivors")]
        for column, cell in enumerate(cells[: len(headings)]):
            numbers.text(column, row, cell, ha="center", va="center", fontsize=9)
        plot.alt += f" {name}: {f'{median} Ktok/s' if rates else 'no figure'} {failed}."
    axes.set_yticks(range(len(arms)), map(wrapped, arms))
    tidy(axes, xlim=(0, top * 1.04), ylim=(len(arms) - 0.5, -0.5), xlabel="steady Ktok/s")
    numbers.set_xticks(range(len(headings)), headings)
    numbers.set_xlim(-0.5, len(headings) - 0.5)
    numbers.tick_params(length=0, labelsize=8.5, labeltop=True, labelbottom=False, labelcolor=GREY)
    numbers.spines[:].set_visible(False)
    return plot


def _draw_bar(axes: Any, row: int, runs: Results, speed: float, top: float) -> str:
    """Returns how the arm's runs failed, if any did."""
    failures = Counter(run.outcome for run in runs if run.ktok_s is None)
    failed = ", ".join(f"{outcome} in {count} of {len(runs)}" for outcome, count in failures.items())
    if rates := slices(runs):
        colour = PALE if failed else YELLOW if "uncompiled" in runs.outcomes() else SKY
        axes.barh(row, speed, 0.66, color=colour)
        axes.plot(rates, [row] * len(rates), ".", color="black", markersize=3, alpha=0.55)
    if failed:
        marker, ink = ("_", GREY) if failures.keys() <= {"unavailable", "invalid"} else ("X", RED)
        axes.plot(top * 0.03, row, marker, color=ink, markersize=9)
        axes.text(top * 0.1, row, wrapped(failed), va="center", color=ink, fontsize=8.5)
    return failed


@responsive
def over_time(results: Results, title: str) -> Plot:
    """A panel for each run: each drafter's rate, batch by batch, with the compiles."""
    alt = " ".join(
        f"{r.arm}: {r.compiles} compiles, {r.survivors} drafters alive at the end." for r in results
    )
    source = f"Grey: Inductor compiles. {results.provenance}."
    plot = new_plot(title, source, alt, 8.6, 0.6 + 1.5 * len(results))
    panels = plot.subplots(len(results), squeeze=False, sharex=True, sharey=True)[:, 0]
    for axes, result in zip(panels, results, strict=True):
        _draw_run(axes, result)
    panels[-1].set_xlabel("seconds")
    handles = {
        line.get_label(): line for axes in panels for line in axes.lines if line.get_label().startswith("d")
    }
    add_legend([handles[name] for name in sorted(handles)], sorted(handles), panels[0])
    return plot


def _shade_compiles(axes: Any, events: list[dict[str, Any]]) -> None:
    began: dict[str, float] = {}
    for event in events:
        if event["what"] == "compile" and event["kind"] == "begin":
            began[event["thread"]] = event["t"]
        elif event["what"] == "compile":
            axes.axvspan(began[event["thread"]], event["t"], color="#DDDDDD", linewidth=0, zorder=0)


def _draw_run(axes: Any, result: Result) -> None:
    _shade_compiles(axes, result.timeline)
    for worker, ends in enumerate(result.get("batch_ends", [])):
        if len(ends) > 1:
            colour, dashes = THREAD_STYLES[worker % len(THREAD_STYLES)]
            rates = result.tokens_per_batch / 1000 / numpy.maximum(numpy.diff(ends), 1e-3)
            axes.step(ends, [rates[0], *rates], dashes, where="pre", color=colour, label=f"drafter-{worker}")
    axes.set_title(literal(f"{result.arm}: {result.outcome}"), loc="left", fontsize=9.5)
    tidy(axes, ylabel="Ktok/s")


@responsive
def losses(results: Results, title: str, unit: str = "nats per byte") -> Plot:
    plot = new_plot(title, f"Mean over the trainers. {results.provenance}.", "", 6.5, 2.8)
    axes = plot.subplots()
    steps = min(len(own) for result in results for own in result.losses)
    for (colour, dashes), result in zip(THREAD_STYLES, results, strict=False):
        mean = numpy.mean([own[:steps] for own in result.losses], axis=0)
        axes.plot(mean, dashes, color=colour, label=literal(result.arm), linewidth=2)
        plot.alt += f" {result.arm}: from {mean[0]:.2f} to {mean[-1]:.2f}."
    axes.legend(frameon=False)
    tidy(axes, xlabel="step", ylabel=f"loss ({unit})")
    return plot
