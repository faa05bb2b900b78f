"""What all plots share: colours that survive colour blindness, a title, a source line and alt text."""

from __future__ import annotations

import base64
import html
import io
import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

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
    "unavailable": "#FFFFFF",
}
CHARACTERS_PER_INCH = 10.5


class Plot(Figure):
    """Shows itself as an <img> with alt text, which survives export to HTML."""

    alt = ""

    def _repr_html_(self) -> str:
        png = io.BytesIO()
        self.savefig(png, format="png", dpi=130, metadata={"Software": None})
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        width = round(self.get_figwidth() * 96)
        size = f'width="{width}" style="max-width:100%;height:auto"'
        return f'<img src="{source}" alt="{html.escape(self.alt)}" {size}>'


def literal(text: str) -> str:
    """Matplotlib would read text between two dollar signs as mathematics."""
    return text.replace("$", r"\$")


def new_plot(title: str, source: str, alt: str, width: float = 8.0, height: float = 4.0) -> Plot:
    """`height` is for the axes; room is added for the title, which states the finding, and the source."""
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
