"""Ktok/s: by remedy and over time; and training losses."""

from __future__ import annotations

import statistics
from collections import Counter

import numpy

from ..intervals import speed_ratio
from ..results import Results
from .drawable import require_results, split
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
    name_rows,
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
    values = {result[key] for result in results if result.get(key) is not None}
    return f"{min(values)}-{max(values)}" if len(values) > 1 else str(min(values, default="-"))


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
    arms = split(results, key)
    if key == "arm" and not baseline:
        baseline = next((name for name in arms if name.startswith("guard") and slices(arms[name])), None)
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
        failures = Counter(run.outcome for run in runs if run.ktok_s is None)
        failed = ", ".join(f"{outcome} in {count} of {len(runs)}" for outcome, count in failures.items())
        cells = ["-", "-", *(_span(runs, count) for count in ("compiles", "eager_calls", "survivors"))]
        if rates:
            speed = statistics.median(rates)
            colour = PALE if failed else YELLOW if "uncompiled" in runs.outcomes() else SKY
            axes.barh(row, speed, 0.66, color=colour)
            axes.plot(rates, [row] * len(rates), "k.", markersize=3, alpha=0.55)
            cells[0] = f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}"
        if baseline and (ratio := speed_ratio(results, name, baseline)).pairs:
            cells[1] = f"{ratio.median:.2f}"
        if failed:
            marker, ink = ("_", GREY) if failures.keys() <= {"unavailable", "invalid"} else ("X", RED)
            axes.plot(top * 0.03, row, marker, color=ink, markersize=9)
            axes.text(top * 0.1, row, wrapped(failed), va="center", color=ink, fontsize=8.5)
        for column, cell in enumerate(cells[: len(headings)]):
            numbers.text(column, row, cell, ha="center", va="center", fontsize=9)
        plot.alt += f" {name}: {f'{cells[0]} Ktok/s' if rates else 'no figure'} {failed}."
    name_rows(axes, arms, xlim=(0, top * 1.04), xlabel="steady Ktok/s")
    numbers.set(
        xticks=range(len(headings)), xticklabels=headings, xlim=(-0.5, len(headings) - 0.5), frame_on=False
    )
    numbers.tick_params(length=0, labelsize=8.5, labeltop=True, labelbottom=False, labelcolor=GREY)
    return plot


@responsive
def over_time(results: Results, title: str) -> Plot:
    """Each drafter's rate in the one run of `results`, batch by batch, with the compiles."""
    (run,) = results
    alt = f"{run.arm}: {run.compiles} compiles, {run.survivors} drafters alive at the end."
    plot = new_plot(title, f"Grey: Inductor compiles. {results.provenance}.", alt, 8.6, 2.1)
    axes = plot.subplots()
    began: dict[str, float] = {}
    for event in run.timeline:
        if event["what"] == "compile" and event["kind"] == "begin":
            began[event["thread"]] = event["t"]
        elif event["what"] == "compile":
            axes.axvspan(began[event["thread"]], event["t"], color="#DDDDDD", linewidth=0, zorder=0)
    for worker, ends in enumerate(run.get("batch_ends", [])):
        if len(ends) > 1:
            colour, dashes = THREAD_STYLES[worker % len(THREAD_STYLES)]
            rates = run.tokens_per_batch / 1000 / numpy.maximum(numpy.diff(ends), 1e-3)
            axes.step(ends, [rates[0], *rates], dashes, color=colour, label=f"drafter-{worker}")
    axes.set_title(literal(f"{run.arm}: {run.outcome}"), loc="left", fontsize=9.5)
    tidy(axes, xlabel="seconds", ylabel="Ktok/s")
    add_legend(axes)
    return plot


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
