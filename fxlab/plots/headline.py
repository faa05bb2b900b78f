"""The headline chart: which remedies survive a recompile, which of those are unsafe, and their speeds."""

from __future__ import annotations

import textwrap

from .. import ledger
from ..results import Result, Results
from .style import GREY, ORANGE, RED, SKY, Plot, is_narrow, new_plot, responsive, tidy

# A remedy has one name everywhere. This says what each is, beside that name.
WHAT_IT_IS = {
    "none": "plain torch",
    "local-wrapper": "strategy 1",
    "disable-check": "strategy 2",
    "module-getattr": "strategy 3",
    "module-replace": "strategy 4",
    "patch-trace": "strategy 5",
    "module-proxy": "strategy 6",
    "warm-up": "of the first shape",
    "warm-up, two lengths": "plain torch, no race",
    "warm-cache": "of the first shape, on disk",
    "force-compile": "a config switch",
    "ignore-nested": "a config switch",
    "eager": "no torch.compile",
    "processes": "one for each worker",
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
    if run.remedy != "processes" and not hazards.where(remedy=run.remedy):
        return UNSAFE, "not tried in our other forced races"
    if run.outcome == "uncompiled":
        return UNSAFE, "some calls silently run uncompiled"
    return SURVIVES, f"{len(ledger.entries(['open']))} known cases stay open" if run.remedy == "guard" else ""


@responsive
def remedies(runs: Results, hazards: Results, title: str) -> Plot:
    """Draw one launch's `runs` of the headline experiment, grouped by judge(), under a `title`."""
    judged = [(*judge(run, hazards), run) for run in runs]
    source = (
        "The remedies take turns on the machine. A dot is one timed slice, and a bar is their median. "
        "This is one launch, and another can differ by a tenth or more, so read only large differences."
        f"\n{runs.provenance}. "
        "We wrote most of the forced races together with the guard's patches, so that count favours it."
        f"\nThe races: {hazards.provenance}."
    )
    row_height = 0.62 if is_narrow() else 0.36
    plot = new_plot(title, source, "", 9, 1.2 + row_height * (len(runs) + 1))
    axes, row = plot.subplots(), 0.0
    ticks: dict[float, str] = {}
    for group, colour in COLOURS.items():
        members = [(why, run) for name, why, run in judged if name == group]
        if members:
            axes.annotate(
                group, (0, row + 0.15), (4, 0), textcoords="offset points", va="center", weight="bold"
            )
            row += 1
        for said, run in members:
            ticks[row] = f"{run.arm} ({WHAT_IT_IS[run.arm]})" if run.arm in WHAT_IT_IS else run.arm
            if run.ktok_s:
                axes.barh(row - 0.17, run.ktok_s, 0.42, color=colour)
                axes.plot(run.slice_ktok_s, [row - 0.17] * len(run.slice_ktok_s), "k.", markersize=3)
                said = f"{run.ktok_s:.1f} Ktok/s" + f": {said}" * bool(said)
                said = textwrap.fill(said, 34) if is_narrow() else said
                axes.annotate(said, (0, row + 0.07), (3, 0), textcoords="offset points", va="top", fontsize=8)
            else:
                axes.annotate(
                    f"× {said}", (0, row), (3, 0), textcoords="offset points", va="center", color=colour
                )
            plot.alt += f" {ticks[row]}: {group.lower()}; {said}."
            row += 1.15 if run.ktok_s else 0.85
    axes.set_yticks([*ticks], [textwrap.fill(label, 20 if is_narrow() else 46) for label in ticks.values()])
    tidy(axes, xlim=(0, None), ylim=(row - 0.4, -0.5), xlabel="thousand tokens a second (Ktok/s)")
    axes.tick_params(axis="y", length=0, labelsize=8 if is_narrow() else 9)
    return plot
