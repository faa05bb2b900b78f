"""A timeline: a lane for each thread, and a row for each event, so that no label can cover another."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Collection
from typing import Any

from ..errors import FxlabError
from ..results import Result, Results
from ..results.privacy import without_escape_codes
from ..results.timeline import Event
from .style import GREY, ORANGE, PALE, RED, SKY, Plot, is_narrow, literal, new_plot, responsive

MOST_EVENTS, MOST_THREADS = 18, 6
LINE_INCHES, LANE_INCHES, MARGIN_INCHES, CHARACTERS_PER_INCH = 0.155, 0.24, 1.0, 15
PAUSES = ("paused", "parked")  # stored results may say "parked"


def _label(event: Event) -> str:
    if event["kind"] != "end":
        return str(event["what"])
    return "goes on" if event["what"].startswith(PAUSES) else f"end of {event['what']}"


@responsive
def timeline(result: Result | Results, title: str | None = None, around: Collection[str] = ()) -> Plot:
    """Draw what each thread of one `result` did, under a `title`: timeline(fxlab.run("compile-vs-call")).

    Events are evenly spaced, since a race is about order. A long record is cut around its first error, or
    around the first event whose `what` is in `around`.
    """
    one = result[0] if isinstance(result, Results) and result else result
    if not isinstance(one, dict) or not one.get("timeline"):
        raise FxlabError("this result has no timeline to draw")
    everything = sorted(one["timeline"], key=lambda event: event["t"])
    source = result.provenance if isinstance(result, Results) else f"On torch {one.get('torch')}"
    ranks = [(e["what"] not in around, e["kind"] != "error", e["kind"] != "mark") for e in everything]
    focus = ranks.index(min(ranks))
    start = max(0, min(focus - MOST_EVENTS // 2, len(everything) - MOST_EVENTS))
    events = everything[start : start + MOST_EVENTS]
    while len({event["thread"] for event in events}) > MOST_THREADS:
        start += (drop_first := focus - start > len(events) // 2)
        events = events[1:] if drop_first else events[:-1]
    if len(events) < len(everything):
        source = f"Events {start + 1} to {start + len(events)} of {len(everything)}. {source}"
    threads = dict.fromkeys(event["thread"] for event in events)
    lanes = {thread: LANE_INCHES * (number + 0.5) for number, thread in enumerate(threads)}
    width, text_at = 3.9 if is_narrow() else 7.5, LANE_INCHES * (len(threads) + 0.2)
    room = int((width - MARGIN_INCHES - text_at) * CHARACTERS_PER_INCH)
    labels = [
        textwrap.wrap(without_escape_codes(f"{e['thread']}: {_label(e)}"), room, max_lines=5) for e in events
    ]
    tops = [0.0, *itertools.accumulate(len(label) + 0.5 for label in labels)]
    plot = new_plot(
        title or f"{one['outcome']}: {one['detail']}",
        f"A line for each thread; time runs down. Blue: in a call or a compile. Orange: in a trace, or "
        f"paused. Grey row: that thread saw FX's tracing flag set.\n{source}.",
        " ".join(f"{e['thread']}: {e['what'][:60]}." for e in events if e["kind"] != "end"),
        width,
        0.4 + LINE_INCHES * tops[-1],
    )
    axes = plot.subplots()
    dots = [top + 0.75 for top in tops[:-1]]
    # Earlier events count too, with no height, so that a span that is still open shows as open.
    heights = [0.0] * start + dots + tops[-1:]
    for thread, x in lanes.items():
        _draw_lane(axes, x, thread, everything, heights)
    for event, label, dot, top, bottom in zip(events, labels, dots, tops, tops[1:], strict=False):
        failed = event["kind"] == "error"
        ink = RED if failed else GREY if event["kind"] == "end" else "black"
        if event["flag"]:
            axes.axhspan(top, bottom, color=PALE, alpha=0.7, linewidth=0, zorder=0)
        marker, size = ("X", 10) if failed else ("o", 3.5)
        axes.plot(lanes[event["thread"]], dot, marker, color=ink, markersize=size, zorder=5)
        axes.text(
            text_at, top + 0.3, literal("\n".join(label)), va="top", fontsize=8.5, color=ink, in_layout=False
        )
    axes.set(xlim=(0, width - MARGIN_INCHES + 0.25), ylim=(tops[-1], 0), xticks=[], frame_on=False)
    axes.set_yticks(dots, [f"{event['t']:.3f} s" for event in events])
    axes.tick_params(length=0, labelsize=8, labelcolor=GREY)
    return plot


def _draw_lane(axes: Any, x: float, thread: str, events: list[Event], heights: list[float]) -> None:
    """From each event's height to the next one's, draw the spans that `thread` has open."""
    axes.axvline(x, color="#BBBBBB", linewidth=0.8, zorder=1)
    spans = []
    for event, (top, bottom) in zip(events, itertools.pairwise(heights), strict=False):
        kind = event["thread"] == thread and event["kind"]
        if kind == "begin":
            spans.append(event["what"])
        elif kind == "end":
            del spans[-1:]
        elif kind == "error" and event.get("ends_thread", True):
            spans.clear()
        for depth, what in enumerate(spans if bottom else []):
            colour = ORANGE if what.startswith((*PAUSES, "trace")) else SKY
            axes.vlines(x, top, bottom, colour, linewidth=7 if depth else 12)
