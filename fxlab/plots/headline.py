"""The headline chart: which remedies survive a recompile, which of those are unsafe, and their speeds."""

from __future__ import annotations

import statistics
import textwrap

from .. import ledger
from ..intervals import speed_ratio
from ..results import Result, Results
from .speed import slices
from .style import BLUE, GREY, ORANGE, RED, SKY, Plot, is_narrow, new_plot, responsive, tidy

LABELS = {
    "none": "No fix",
    "local-wrapper": "Strategy 1: a thread-local in the flag's place",
    "disable-check": "Strategy 2: disable the check",
    "module-getattr": "Strategy 3: a module __getattr__",
    "module-replace": "Strategy 4: replace the module",
    "patch-trace": "Strategy 5: patch the trace and the check",
    "module-proxy": "Strategy 6: a proxy for the module",
    "first-call-lock": "Lock each thread's first call",
    "warm-up": "Warm up the first shape",
    "warm-up, two lengths": "Warm up two lengths, which leaves no recompile here",
    "warm-cache": "Cache the first shape on disk",
    "lock-every-call": "Lock every call",
    "force-compile": "Config: compile during an FX trace",
    "ignore-nested": "Config: ignore a nested trace",
    "eager": "Drop torch.compile",
    "guard": "fxlab's guard",
    "guard, release_gil": "fxlab's guard, with release_gil",
    "processes": "A process for each worker",
    "a graph per thread": "The guard on 3 emulated GPUs",
}
DIE, UNSAFE, SURVIVES, NO_RESULT = "Threads die", "Survives, but unsafe", "Survives", "No result"
COLOURS = {SURVIVES: SKY, UNSAFE: ORANGE, DIE: RED, NO_RESULT: GREY}


def judge(run: Result, hazards: Results) -> tuple[str, str]:
    """The group of one `run`, and the reason, from how its remedy fared in the forced `hazards`."""
    if run.outcome == "crash":
        return DIE, f"{run.workers - (run.survivors or 0)} of {run.workers} threads die"
    if run.ktok_s is None:
        return NO_RESULT, run.outcome
    failed = {r.hazard for r in hazards.where(remedy=run.remedy) if r.outcome in ("crash", "wrong", "killed")}
    if "nested-trace" in failed:
        slow = ", and calls run uncompiled" * (run.outcome == "uncompiled")
        return UNSAFE, f"turns off torch's safety check{slow}"
    if failed:
        return UNSAFE, f"fails {len(failed)} of our forced races"
    if run.outcome == "uncompiled":
        return UNSAFE, "some calls silently run uncompiled"
    return SURVIVES, f"{len(ledger.entries(['open']))} known cases stay open" if run.remedy == "guard" else ""


@responsive
def remedies(runs: Results, hazards: Results, title: str) -> Plot:
    """Draw the `runs` of the headline experiment, grouped by judge(), under a `title`."""
    judged = [(*judge(run, hazards), run) for run in runs]
    guard_speed = statistics.median(slices(runs.where(arm="guard")) or [0])
    source = (
        "The remedies take turns on the machine, in rounds. A bar is the median ratio to the guard in the "
        "same round, times the guard's median speed. Lines are 95% intervals over the rounds of one launch: "
        f"where one crosses the dashes, this run cannot tell that speed from the guard's."
        f"\n{runs.provenance}. "
        "We wrote most of the forced races together with the guard's patches, so that count favours it."
        f"\nThe races: {hazards.provenance}."
    )
    row_height = 0.62 if is_narrow() else 0.36
    plot = new_plot(title, source, "", 9, 1.2 + row_height * (len(runs) + 1))
    axes, row, top = plot.subplots(), 0.0, 1.0
    ticks: dict[float, str] = {}
    for group, colour in COLOURS.items():
        members = [(why, run) for name, why, run in judged if name == group]
        if members:
            axes.annotate(
                group, (0, row + 0.15), (4, 0), textcoords="offset points", va="center", weight="bold"
            )
            row += 1
        for why, run in sorted(members, key=lambda member: member[1].arm != "guard"):
            ticks[row], ratio = LABELS.get(run.arm, run.arm), speed_ratio(runs, run.arm, "guard")
            if ratio.pairs:
                speed, low, high = (guard_speed * value for value in ratio[:3])
                axes.barh(row - 0.17, speed, 0.42, color=BLUE if run.arm.startswith("guard") else colour)
                axes.plot([low, high], [row - 0.17] * 2, color="black", linewidth=1.3, zorder=4)
                said, top = (
                    f"{speed:.0f} Ktok/s, {ratio.median:.2f}x" + f": {why}" * bool(why),
                    max(top, high),
                )
                said = textwrap.fill(said, 34) if is_narrow() else said
                axes.annotate(said, (0, row + 0.07), (3, 0), textcoords="offset points", va="top", fontsize=8)
            else:
                said = why
                axes.annotate(
                    f"× {why}", (0, row), (3, 0), textcoords="offset points", va="center", color=colour
                )
            plot.alt += f" {ticks[row]}: {group.lower()}; {said}."
            row += 1.15 if ratio.pairs else 0.85
    axes.axvline(guard_speed, color=GREY, linestyle="--", linewidth=0.8, zorder=0)
    axes.set_yticks([*ticks], [textwrap.fill(label, 20 if is_narrow() else 46) for label in ticks.values()])
    tidy(axes, xlim=(0, top * 1.05), ylim=(row - 0.4, -0.5), xlabel="thousand tokens a second (Ktok/s)")
    axes.tick_params(axis="y", length=0, labelsize=8 if is_narrow() else 9)
    for label, name in zip(axes.get_yticklabels(), ticks.values(), strict=True):
        label.set_fontweight("bold" if name == LABELS["guard"] else "normal")
    return plot
