"""What all plots share: colours that survive colour blindness, a title, a source line and alt text."""

from __future__ import annotations

import base64
import contextvars
import functools
import html
import io
import os
import textwrap
import warnings
from collections.abc import Callable, Collection
from typing import Any, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..results import RESULTS_VARIABLE

# Okabe and Ito's palette.
BLUE, SKY, GREEN, YELLOW, ORANGE, RED, PURPLE = (
    "#0072B2",
    "#56B4E9",
    "#009E73",
    "#F0E442",
    "#E69F00",
    "#D55E00",
    "#CC79A7",
)
GREY, PALE = "#666666", "#E6E6E6"
OUTCOME_COLOURS = {
    "ok": "#BFE2F7",
    "waiting": GREEN,
    "crash": RED,
    "wrong": ORANGE,
    "uncompiled": YELLOW,
    "hang": PURPLE,
    "killed": "#3B1F0B",
    "invalid": PALE,
    "bug": "#000000",
    "unavailable": "#FFFFFF",
}
CHARACTERS_PER_INCH = 9.8
# At a phone's 358 px, 8 pt type is then just over 10 px.
NARROW_INCHES = 3.9
_narrow = contextvars.ContextVar("narrow", default=False)
is_narrow = _narrow.get
Arguments = ParamSpec("Arguments")


class Plot(Figure):
    """Shows itself as an <img> with alt text, which survives export to HTML."""

    alt = ""
    for_a_phone: Callable[[], Plot] | None = None

    def _repr_html_(self) -> str:
        return self.as_html(with_narrow=RESULTS_VARIABLE in os.environ)  # only a report's pages go to phones

    def as_html(self, with_narrow: bool) -> str:
        image = (
            f'<img src="{self._as_url(130)}" alt="{html.escape(self.alt)}" '
            f'width="{round(self.get_figwidth() * 96)}" style="max-width:100%;height:auto">'
        )
        if not (self.for_a_phone and with_narrow):
            return image
        return (
            f'<picture><source media="(max-width: 860px)" srcset="{self.for_a_phone()._as_url(200)}" '
            f'width="{round(NARROW_INCHES * 110)}">{image}</picture>'
        )

    def _as_url(self, dpi: int) -> str:
        image, kind = io.BytesIO(), "png"
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            matplotlib.rc_context({"svg.fonttype": "none"}),
        ):
            self.savefig(image, format="png", dpi=dpi, metadata={"Software": None})
            # Matplotlib's font lacks many scripts, such as Chinese. In an SVG, the browser draws the text.
            if any("missing from" in str(warning.message) for warning in caught):
                image, kind = io.BytesIO(), "svg+xml"
                self.savefig(image, format="svg")
        return f"data:image/{kind};base64,{base64.b64encode(image.getvalue()).decode()}"


def responsive(draw: Callable[Arguments, Plot]) -> Callable[Arguments, Plot]:
    """The plot can be drawn again, narrow. Shrunk to fit a phone, its labels could not be read."""

    @functools.wraps(draw)
    def draw_wide(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Plot:
        plot, phone = draw(*args, **kwargs), contextvars.copy_context()
        phone.run(_narrow.set, True)
        plot.for_a_phone = lambda: phone.run(draw, *args, **kwargs)
        return plot

    return draw_wide


def wrapped(label: str) -> str:
    return literal(textwrap.fill(label, 18) if is_narrow() else label)


def add_legend(axes: Axes) -> None:
    """Outside the axes: beside them, or above them on a phone."""
    place = (
        {"bbox_to_anchor": (1, 1.12), "loc": "lower right", "ncols": 3}
        if is_narrow()
        else {"bbox_to_anchor": (1, 1), "loc": "upper left"}
    )
    axes.legend(fontsize=8, frameon=False, handlelength=1.5, columnspacing=0.8, **place)


def literal(text: str) -> str:
    """Matplotlib would read text between two dollar signs as mathematics."""
    return text.replace("$", r"\$")


def new_plot(title: str, source: str, alt: str, width: float = 8.0, height: float = 4.0) -> Plot:
    """`height` is for the axes; room is added for the title, which states the finding, and the source."""
    width = NARROW_INCHES if is_narrow() else width
    heading = textwrap.wrap(title, int(width * CHARACTERS_PER_INCH))
    footing = [line for part in source.split("\n") for line in textwrap.wrap(part, int(width * 16))]
    plot = Plot(figsize=(width, height + 0.24 * len(heading) + 0.15 * len(footing)), layout="constrained")
    plot.suptitle(literal("\n".join(heading)), x=0.01, ha="left", fontsize=11.5, fontweight="bold")
    plot.supxlabel(literal("\n".join(footing)), x=0.01, ha="left", fontsize=8, color=GREY)
    plot.alt = f"{title}. {alt}"
    return plot


def tidy(axes: Axes, **labels: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    axes.set(**labels)


def name_rows(axes: Axes, names: Collection[str], **labels: Any) -> None:
    """Like tidy(), for a chart whose rows 0, 1, ... run downward and have these `names`."""
    axes.set_yticks(range(len(names)), map(wrapped, names))
    tidy(axes, ylim=(len(names) - 0.5, -0.5), **labels)
