"""How a notebook shows the result of `fxlab check`."""

from __future__ import annotations

import html

from IPython.display import HTML, display

from .. import plots
from ..live.wording import finding
from ..results import Result, Results
from ..showing import without_math
from .lab import note


def verdict(found: Results) -> None:
    result, name = found[0], html.escape(found[0].verdict)
    display(HTML(f'<p style="font-size:1.25em"><b>{name}</b>: {html.escape(result.detail)}</p>'))
    for step in result.advice:
        note(f"Next: {step}")
    note(f"`{result.job}`. {found.provenance}.")


def findings(found: Results) -> None:
    parts = []
    for each in found[0].findings:
        what, places = finding(each)
        parts += [f"<p><b>{each['run'].capitalize()}:</b> {html.escape(what)}</p>", *map(_block, places)]
    for name, run in found[0].runs.items():
        folded = {f"the traceback of {thread}": text for thread, text in run["tracebacks"].items()}
        for what, text in {**folded, "the end of its output": run.get("printed")}.items():
            summary = f"<summary>{name.capitalize()} run: {html.escape(what)}</summary>"
            parts += [f"<details>{summary}{_block(text)}</details>"] if text else []
    body = "<p>Nothing was seen to go wrong.</p>" * (not found[0].findings) + "".join(parts)
    display(HTML(without_math(body)))


def timelines(found: Results) -> None:
    for name, run in found[0].runs.items():
        if not run["timeline"]:
            note(f"The {name} run neither compiled nor traced.")
            continue
        drawn = [Result(timeline=run["timeline"], torch=found[0].torch)]
        one = Results(drawn, environment=found.environment, header=found.header, recorded=found.recorded)
        count = sum(each["run"] == name for each in found[0].findings)
        display(plots.timeline(one, f"The {name} run: {count or 'no'} finding{'s' * (count > 1)}"))


def _block(text: str) -> str:
    return f'<pre style="white-space:pre-wrap">{html.escape(text)}</pre>'
