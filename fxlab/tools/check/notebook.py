"""How a notebook shows the result of `fxlab check`."""

from __future__ import annotations

import html
from collections.abc import Iterator

from IPython.display import HTML, display

from ... import plots
from ...errors import FxlabError
from ...pages.notes import note
from ...plots.style import Plot
from ...results import Result, Results
from ...results.privacy import without_escape_codes
from ...results.showing import with_code, without_math
from .text import by_kind, finding, own_guard, own_output


def require_finished(found: Results | None) -> None:
    if not found:
        raise FxlabError("there is no check to show: the cell that runs the job has not finished")


def verdict(found: Results) -> None:
    """Show the verdict of the check `found`, and what to do about it."""
    require_finished(found)
    result, name = found[0], html.escape(found[0].verdict)
    display(
        HTML(without_math(f'<p style="font-size:1.25em"><b>{name}</b>: {html.escape(result.detail)}</p>'))
    )
    if installed := own_guard(result):
        note(installed)
    for step in result.advice:
        note(f"Next: {step}")
    note(f"`{result.job}`. {found.provenance}. {result.get('left_out', '')}")


def findings(found: Results) -> None:
    """Show each finding and each error of the check `found`, with its lines."""
    require_finished(found)
    display(HTML(without_math(findings_as_html(found[0]) or "<p>The check has no finding to show.</p>")))


def timelines(found: Results) -> None:
    """Draw what each thread did, in each run of the check `found`."""
    require_finished(found)
    display(*timeline_plots(found))


def findings_as_html(result: Result) -> str:
    parts = []
    for explanation, found_together in by_kind(result):
        parts += [f"<h3>{html.escape(explanation.title)}</h3><p>{with_code(explanation.cost)}</p>"]
        for each in found_together:
            what, places = finding(each)
            parts += [
                f"<p><b>In the {each['run']} run,</b> {html.escape(what)}</p>",
                _block("\n".join(places)),
            ]
    for name, run in result.runs.items():
        folded = {f"the traceback of {thread}": text for thread, text in run["tracebacks"].items()}
        for what, text in {**folded, "the end of its output": "\n".join(own_output(run))}.items():
            summary = f"<summary>{name.capitalize()} run: {html.escape(what)}</summary>"
            parts += [f"<details>{summary}{_block(text)}</details>"] if text else []
    return without_escape_codes("".join(parts))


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


def _block(text: str) -> str:
    return f'<pre style="white-space:pre-wrap">{html.escape(text)}</pre>' if text else ""
