"""A timeline: a lane for each thread, and a row for each event, so that no label can cover another."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Collection
from typing import Any

from ..errors import FxlabError
from ..results import Result, Results
from ..results.privacy import without_escape_codes
from .style import GREY, ORANGE, PALE, RED, SKY, Plot, is_narrow, literal, new_plot, responsive

MOST_EVENTS, MOST_THREADS = 18, 6
LINE_INCHES, LANE_INCHES, MARGIN_INCHES, CHARACTERS_PER_INCH = 0.155, 0.24, 1.0, 15


def _label(event: dict[str, Any]) -> str:
    if event["kind"] != "end":
        return str(event["what"])
    # Stored results may say "parked".
    return "goes on" if event["what"].startswith(("paused", "parked")) else f"end of {event['what']}"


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
    threads = list(dict.fromkeys(event["thread"] for event in events))
    width, text_at = 3.9 if is_narrow() else 7.5, LANE_INCHES * (len(threads) + 0.2)
    room = int((width - MARGIN_INCHES - text_at) * CHARACTERS_PER_INCH)
    texts = [without_escape_codes(f"{e['thread']}: {_label(e)}") for e in events]
    labels = [textwrap.wrap(text, room, max_lines=5) for text in texts]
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
    for lane, thread in enumerate(threads):
        x, spans = LANE_INCHES * (lane + 0.5), []
        axes.axvline(x, color="#BBBBBB", linewidth=0.8, zorder=1)
        # Earlier events count too, so that a span that is still open shows as open.
        for row, event in enumerate(everything[: start + len(events)], -start):
            if event["thread"] == thread and event["kind"] == "begin":
                spans.append(event["what"])
            elif event["thread"] == thread and (
                event["kind"] == "end" or event.get("ends_thread", True) * (event["kind"] == "error")
            ):
                del spans[-1 if event["kind"] == "end" else 0 :]
            for depth, what in enumerate(spans if row >= -1 else []):
                inner = what.startswith(("paused", "parked", "trace"))
                ends = [tops[row] + 0.75 if row >= 0 else 0, min(tops[row + 1] + 0.75, tops[-1])]
                axes.plot(
                    [x, x],
                    ends,
                    color=ORANGE if inner else SKY,
                    linewidth=7 if depth else 12,
                    solid_capstyle="butt",
                )
    for event, label, top, bottom in zip(events, labels, tops, tops[1:], strict=False):
        failed, x = event["kind"] == "error", LANE_INCHES * (threads.index(event["thread"]) + 0.5)
        ink = RED if failed else GREY if event["kind"] == "end" else "black"
        if event["flag"]:
            axes.axhspan(top, bottom, color=PALE, alpha=0.7, linewidth=0, zorder=0)
        axes.plot(
            x, top + 0.75, "X" if failed else "o", color=ink, markersize=10 if failed else 3.5, zorder=5
        )
        text = literal("\n".join(label))
        axes.text(text_at, top + 0.3, text, va="top", fontsize=8.5, color=ink).set_in_layout(False)
    axes.set(xlim=(0, width - MARGIN_INCHES + 0.25), ylim=(tops[-1], 0), xticks=[])
    axes.set_yticks([top + 0.75 for top in tops[:-1]], [f"{event['t']:.3f} s" for event in events])
    axes.tick_params(length=0, labelsize=8, labelcolor=GREY)
    axes.spines[:].set_visible(False)
    return plot
