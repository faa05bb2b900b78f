"""How a notebook shows the result of `fxlab check`."""

from __future__ import annotations

import html
from collections.abc import Iterator

from IPython.display import HTML, display

from ... import plots
from ...errors import FxlabError
from ...pages.notes import note
from ...pages.templating import templates
from ...plots.style import Plot
from ...results import Result, Results
from ...results.privacy import without_escape_codes
from ...results.showing import without_math
from . import text


def require_finished(found: Results | None) -> None:
    if not found:
        raise FxlabError("there is no check to show: the cell that runs the job has not finished")


def verdict(found: Results) -> None:
    """Show the verdict of the check `found`, and what to do about it."""
    require_finished(found)
    result, name = found[0], html.escape(found[0].verdict)
    detail = html.escape(without_escape_codes(result.detail))
    display(HTML(without_math(f'<p style="font-size:1.25em"><b>{name}</b>: {detail}</p>')))
    if installed := text.own_guard(result):
        note(installed)
    for step in result.advice:
        note(f"Next: {step}")
    note(f"`{result.job}`. {found.provenance}. {result.get('left_out', '')}")


def findings(found: Results) -> None:
    """Show each finding and each error of the check `found`, with its lines."""
    require_finished(found)
    markup = templates().get_template("findings.html").render(result=found[0], text=text)
    display(HTML(without_math(without_escape_codes(markup))))


def timelines(found: Results) -> None:
    """Draw what each thread did, in each run of the check `found`."""
    require_finished(found)
    display(*timeline_plots(found))


def timeline_plots(found: Results) -> Iterator[Plot]:
    for name, run in found[0].runs.items():
        if run["timeline"]:
            events = [
                {**event, **{key: without_escape_codes(event[key]) for key in ("thread", "what")}}
                for event in run["timeline"]
            ]
            drawn = [Result(timeline=events, torch=found[0].torch)]
            one = Results(drawn, environment=found.environment, header=found.header, recorded=found.recorded)
            count = sum(each["run"] == name for each in found[0].findings)
            outcome = f"{count or 'no'} finding{'s' * (count > 1)}"
            if not count and (run.get("failure") or run["failures"]):
                outcome = "it had errors, which no known thread bug explains"
            yield plots.timeline(one, f"The {name} run: {outcome}")
