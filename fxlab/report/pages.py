"""Executed notebooks as self-contained HTML, with no script and no outside request."""

from __future__ import annotations

import base64
import re
from pathlib import Path
from typing import Any

from markupsafe import Markup

from .. import ledger
from ..experiment.catalogue import FOR_GPUS
from ..experiment.shipped_results import gpu_recording, recording
from ..intervals import speed_ratio
from ..pages.templating import templates
from ..plots import headline
from ..results import Results, load
from .execute import Executed
from .jupyter import GROUPS, shipped_notebooks

_NOTEBOOK_LINK = re.compile(r'<a href="([\w-]+)\.ipynb(?:#([^"]*))?">(.*?)</a>', re.S)
_NEXT = re.compile(r'<p>Next[^<]*<a href="([\w-]+)\.ipynb".*?</p>', re.S)


def render(
    executed: list[Executed], results: Path, about: dict[str, Any], single_file: bool
) -> dict[str, str]:
    """The report's files: their names and their texts. `results` holds what the notebooks kept."""
    by_name, known = {page.name: page for page in executed}, {p.stem[:2]: p.stem for p in shipped_notebooks()}
    left_out = [name for name in known.values() if name not in by_name]
    groups = {
        title: [by_name.pop(known[number]) for number in numbers if known[number] in by_name]
        for title, numbers in GROUPS.items()
    }
    groups["Your own notebooks"] = list(by_name.values())
    executed = [page for pages in groups.values() for page in pages]
    names = [page.name for page in executed]

    def href(name: str, heading: str | None = None) -> str:
        place = f"{name}-{heading}" if heading else name
        if single_file:
            return f"#{place}"
        return f"{name}.html#{place}" if heading else f"{name}.html"

    def relink(text: str) -> str:
        text = _NEXT.sub(lambda paragraph: paragraph[0] if paragraph[1] in names else "", text)
        return _NOTEBOOK_LINK.sub(
            lambda link: f'<a href="{href(link[1], link[2])}">{link[3]}</a>' if link[1] in names else link[3],
            text,
        )

    files = {}

    def download(path: Path) -> str:
        """Take a file of results into the report, and return its address there."""
        if single_file:
            return f"data:application/octet-stream;base64,{base64.b64encode(path.read_bytes()).decode()}"
        address = f"results/{path.name}"
        files[address] = path.read_bytes().decode()
        return address

    pages = templates()
    pages.globals.update(about, href=href, download=download, pages=executed, single_file=single_file)
    index = pages.get_template("index.html").render(
        _front_page(results), groups=groups, left_out=left_out, files=sorted(results.glob("*.json"))
    )
    for number, page in enumerate([] if single_file else executed):
        files[href(page.name)] = relink(pages.get_template("page.html").render(page=page, number=number))
    return {**files, "index.html": relink(index)}  # last, so that it never links to what is not there yet


def _front_page(results: Path) -> dict[str, Any]:
    """This report's own results where its notebooks made them, and otherwise the shipped recordings."""

    def best(name: str) -> Results:
        if not (path := results / f"{name}.json").exists():
            return recording(name)
        found = load(path)
        found.recorded = bool(found.header.get("recorded"))
        return found

    race, matching, overhead = best("headline-auto"), best("matching-processes"), best("overhead")
    hazards = recording("whole-grid").where(torch="2.11.0")
    chart = headline.remedies(
        race.where(seed=0), hazards, "Three threads meet a recompile: who survives it, and how fast?"
    )
    return {
        "chart": Markup(chart._repr_html_()),
        "costs": [row for row in overhead[0].rows if row["arm"] == "guard"],
        "plain_speed": speed_ratio(matching, "threads", "processes").median,
        "released_speed": speed_ratio(matching, "threads, release_gil", "processes").median,
        "cost_provenance": overhead.provenance,
        "open_cases": len(ledger.entries(["open"])),
        "gpus": sorted({found.environment["gpus"][0] for found in map(gpu_recording, FOR_GPUS) if found}),
    }
