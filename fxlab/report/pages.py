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

from .. import plots
from ..notebook.slow import CONTENDERS, recording
from ..privacy import scrub
from ..results import Results, load
from .execute import Executed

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

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True
    )
    templates.filters.update(markdown=_markdown, python=_python, output=_output)
    templates.globals.update(
        href=href, download=download, highlighting=Markup(HtmlFormatter().get_style_defs(".highlight"))
    )
    context = {
        **about,
        "pages": executed,
        "single_file": single_file,
        "files": sorted(results.glob("*.json")),
        "figures": _front_figures(results),
    }
    files = {"index.html": templates.get_template("index.html").render(context)}
    for number, page in enumerate([] if single_file else executed):
        files[f"{page.name}.html"] = templates.get_template("page.html").render(
            context, page=page, number=number
        )
    return {name: _NOTEBOOK_LINK.sub(relink, _scrub_text(text)) for name, text in files.items()}


def _scrub_text(page: str) -> str:
    return "".join(
        part if index % 2 else scrub(part) for index, part in enumerate(re.split(r"(;base64,[\w+/=]+)", page))
    )


def _front_figures(results: Path) -> list[Markup]:
    """This report's own results where its notebooks made them, and otherwise the shipped recordings."""

    def best(live: str, recorded: str) -> Results:
        if (results / f"{live}.json").exists():
            found = load(results / f"{live}.json")
            found.recorded = False
            return found
        return recording(recorded).where(torch="2.11.0")

    figures = [
        plots.grid(
            best("fix-grid", "whole-grid").where(remedy=CONTENDERS),
            "Each hazard, forced, under each remedy",
        ),
        plots.throughput(
            best("attention", "attention-remedies"), "What each remedy costs: three threads of flex attention"
        ),
    ]
    return [Markup(figure._repr_html_()) for figure in figures]


def _markdown(text: str) -> Markup:
    # Ids are dropped because they would collide in the single file.
    return Markup(_HEADING_ANCHOR.sub(lambda match: match[1] or "", markdown2html_mistune(text)))


def _python(code: str) -> Markup:
    return Markup(highlight(scrub(code), PythonLexer(), HtmlFormatter()))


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
