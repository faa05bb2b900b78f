"""Executed notebooks as self-contained HTML, with no script and no outside request."""

from __future__ import annotations

import base64
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from nbconvert.filters import ansi2html, markdown2html_mistune
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from .. import ledger
from ..experiment.catalogue import FOR_GPUS
from ..experiment.recordings import gpu_recording, recording
from ..intervals import speed_ratio
from ..plots import headline
from ..results import Results, load
from ..results.showing import with_code
from .execute import Executed

GENERATOR = '<meta name="generator" content="fxlab">'
_NOTEBOOK_LINK = re.compile(r'<a href="([\w-]+)\.ipynb(?:#[^"]*)?">(.*?)</a>', re.S)
_HEADING_ANCHOR = re.compile(r'(<h\d) id="[^"]*"|<a class="anchor-link".*?</a>')


def render(
    executed: list[Executed], results: Path, about: dict[str, Any], single_file: bool
) -> dict[str, str]:
    """File names and their HTML. `results` holds what the notebooks kept."""
    names = [page.name for page in executed]

    def href(name: str) -> str:
        return f"#{name}" if single_file else f"{name}.html"

    def relink(match: re.Match[str]) -> str:
        return f'<a href="{href(match[1])}">{match[2]}</a>' if match[1] in names else match[2]

    def download(path: Path) -> str:
        if not single_file:
            return f"results/{path.name}"
        return f"data:application/octet-stream;base64,{base64.b64encode(path.read_bytes()).decode()}"

    pages = templates()
    pages.globals.update(href=href, download=download)
    context = {
        **about,
        "pages": executed,
        "single_file": single_file,
        "files": sorted(results.glob("*.json")),
        **_front_page(results),
    }
    files = {"index.html": pages.get_template("index.html").render(context)}
    for number, page in enumerate([] if single_file else executed):
        files[f"{page.name}.html"] = pages.get_template("page.html").render(context, page=page, number=number)
    return {name: _NOTEBOOK_LINK.sub(relink, text) for name, text in files.items()}


def templates() -> jinja2.Environment:
    made = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True)
    made.filters.update(
        markdown=_markdown, python=_python, output=_output, ticks=lambda text: Markup(with_code(text))
    )
    made.globals.update(
        generator=Markup(GENERATOR), highlighting=Markup(HtmlFormatter().get_style_defs(".highlight"))
    )
    return made


def _front_page(results: Path) -> dict[str, Any]:
    """This report's own results where its notebooks made them, and otherwise the shipped recordings."""

    def best(name: str) -> Results:
        if not (results / f"{name}.json").exists():
            return recording(name)
        found = load(results / f"{name}.json")
        found.recorded = bool(found.header.get("recorded"))
        return found

    race, matching, overhead = best("headline"), best("matching-processes"), best("overhead")
    hazards = recording("whole-grid").where(torch="2.11.0")
    chart = headline.remedies(race, hazards, "Three threads meet a recompile: who survives it, and how fast?")
    calls = [row for row in overhead[0].rows if row["arm"] == "guard" and row["call"] != "draw"]
    on_gpus = [found for name in FOR_GPUS if (found := gpu_recording(name))]
    return {
        "chart": Markup(chart._repr_html_()),
        "added": max(row["ratio"] for row in calls) - 1,
        "plain_speed": speed_ratio(matching, "threads", "processes").median,
        "released_speed": speed_ratio(matching, "threads, release_gil", "processes").median,
        "cost_provenance": matching.provenance,
        "open_cases": sum(entry["state"] == "open" for entry in ledger.entries()),
        "gpus": sorted({found.environment["gpus"][0] for found in on_gpus}),
    }


def _markdown(text: str) -> Markup:
    # Ids are dropped because they would collide in the single file.
    return Markup(_HEADING_ANCHOR.sub(lambda match: match[1] or "", markdown2html_mistune(text)))


def _python(code: str) -> Markup:
    return Markup(highlight(code, PythonLexer(), HtmlFormatter()))


def _output(output: Any) -> Markup:
    data = output.get("data", {})
    if "text/html" in data:
        return Markup(data["text/html"])
    if "text/markdown" in data:
        return _markdown(data["text/markdown"])
    if "image/png" in data:
        return Markup('<img src="data:image/png;base64,{}" alt="{}">').format(
            data["image/png"].strip(), data.get("text/plain", "A plot")
        )
    text = output.get("text") or "\n".join(output.get("traceback", [])) or data.get("text/plain", "")
    return Markup('<pre class="{}">{}</pre>').format(output.output_type, Markup(ansi2html(text)))
