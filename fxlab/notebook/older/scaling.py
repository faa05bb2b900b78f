"""Called as fxlab.plots.speed.scaling: Ktok/s by number of workers."""

import numpy

from fxlab.plots.speed import THREAD_STYLES, slices
from fxlab.plots.style import Plot, new_plot, responsive, tidy
from fxlab.results import Results


@responsive
def scaling(results: Results, title: str) -> Plot:
    plot = new_plot(
        title, f"Medians, with the middle half of the slices. {results.provenance}.", "", 6.5, 3.0
    )
    axes = plot.subplots()
    workers = sorted({result.workers for result in results})
    for (colour, dashes), remedy in zip(
        THREAD_STYLES, dict.fromkeys(r.remedy for r in results), strict=False
    ):
        rates = [slices(results.where(remedy=remedy, workers=count)) or [numpy.nan] for count in workers]
        low, middle, high = numpy.array([numpy.percentile(found, [25, 50, 75]) for found in rates]).T
        axes.errorbar(
            workers,
            middle,
            [middle - low, high - middle],
            fmt=f"o{dashes}",
            color=colour,
            capsize=3,
            label=remedy,
        )
        plot.alt += f" {remedy}: {', '.join(f'{rate:.3g}' for rate in middle)} Ktok/s."
    axes.legend(frameon=False)
    tidy(axes, xticks=workers, xlabel="drafters", ylabel="Ktok/s in steady state", ylim=(0, None))
    return plot
