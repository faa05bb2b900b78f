"""A timeline: a lane for each thread, with the FX flag beneath."""

from __future__ import annotations

import textwrap
from typing import Any

from matplotlib.axes import Axes

from ..errors import FxlabError
from ..results import Result, Results
from .style import BLUE, GREY, ORANGE, RED, SKY, Plot, literal, new_plot, tidy

MOST_EVENTS = 16


def timeline(result: Result | Results, title: str | None = None) -> Plot:
    """Events are evenly spaced, since a race is about order. A long record is cut round its first error."""
    one = result[0] if isinstance(result, Results) and result else result
    everything = one.get("timeline") if isinstance(one, dict) else None
    if not everything or not isinstance(one, dict):
        raise FxlabError("this result has no timeline to draw")
    source = result.provenance if isinstance(result, Results) else f"On torch {one.get('torch')}"
    first_error = next((index for index, event in enumerate(everything) if event["kind"] == "error"), 0)
    start = max(0, min(first_error - MOST_EVENTS * 2 // 3, len(everything) - MOST_EVENTS))
    events = everything[start : start + MOST_EVENTS]
    threads = sorted({event["thread"] for event in events}, key=lambda name: (name != "holder", name))
    if len(events) < len(everything):
        source = f"Events {start + 1} to {start + len(events)} of {len(everything)}. {source}"
    alt = " ".join(f"{e['thread']}: {e['what'][:60]}." for e in events if e["kind"] != "end")
    width = 8.0 if len(events) < 14 else 10.0
    plot = new_plot(
        title or f"{one['outcome']}: {one['detail']}", f"{source}.", alt, width, 1.4 + 0.95 * len(threads)
    )
    lanes, flag = plot.subplots(2, sharex=True, height_ratios=[1.6 * len(threads), 1])
    for row, thread in enumerate(threads):
        # Earlier events are drawn off to the left, so that a span that is still open shows as open.
        own = [
            (x - start, e) for x, e in enumerate(everything[: start + len(events)]) if e["thread"] == thread
        ]
        _draw_lane(lanes, row, own, len(events), width * 12 / len(events))
    lanes.set_yticks(range(len(threads)), map(literal, threads))
    tidy(lanes, ylim=(len(threads) - 0.35, -0.5), xlim=(-0.5, len(events) - 0.3))
    seen = [int(event["flag"]) for event in events]
    flag.step(range(len(events)), seen, where="post", color=BLUE, marker="o", markersize=4)
    flag.set_yticks([0, 1], ["flag False", "flag True"])
    stride = 1 + len(events) // 15
    flag.set_xticks(range(0, len(events), stride), [f"{event['t'] * 1000:.0f}" for event in events[::stride]])
    tidy(
        flag,
        ylim=(-0.4, 1.4),
        xlabel="events in order, with their time in ms; the flag as that event's thread saw it",
    )
    return plot


def _draw_lane(
    axes: Axes, row: int, events: list[tuple[int, dict[str, Any]]], end: int, characters: float
) -> None:
    open_spans: list[tuple[float, str]] = []

    def close(x: float) -> None:
        begin, what = open_spans.pop()
        if x < 0:
            return
        begin = max(begin, -0.5)
        depth, inner = min(len(open_spans), 1), what.startswith(("parked", "trace "))
        top = row - 0.4 + 0.27 * depth
        axes.barh(
            top, x - begin, 0.26, begin, align="edge", color=ORANGE if inner else SKY, edgecolor="white"
        )
        if len(open_spans) < 2:
            room = max(int((x - begin) * characters), 2)
            label = what if len(what) <= room else f"{what[: room - 1]}…"
            axes.text(begin + 0.04, top + 0.14, literal(label), va="center", fontsize=8.5)

    # An error's text hugs its own lane, unless the labels of marks are in the way.
    error_drop = 0.44 if any(event["kind"] == "mark" for _, event in events) else 0.14
    axes.axhline(row, color="#DDDDDD", linewidth=0.8, zorder=0)
    for x, event in events:
        if event["kind"] == "begin":
            open_spans.append((x, event["what"]))
        elif event["kind"] == "end":
            if open_spans:
                close(x)
        else:
            failed = event["kind"] == "error"
            while failed and open_spans:
                close(x)
            if x < 0:
                continue
            axes.plot(
                x, row, "X" if failed else "o", color=RED if failed else GREY, markersize=11 if failed else 5
            )
            side = "right" if x > end * 0.65 else "left" if x < end * 0.35 else "center"
            if failed:
                text = textwrap.shorten(event["what"], 90, placeholder=" …")
                axes.text(x, row + error_drop, literal(text), ha=side, va="top", fontsize=8.5, color=RED)
            else:
                text = textwrap.fill(event["what"], max(int(characters), 12), max_lines=2, placeholder=" …")
                axes.text(x, row + 0.1, literal(text), ha="center", va="top", fontsize=8)
    while open_spans:
        close(end - 0.5)
