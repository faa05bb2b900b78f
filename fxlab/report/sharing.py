"""Scrub what a run produced. Prose, templates and markup are our own, and stay as they are."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ..results import Results, load
from ..results.baseline import store
from ..results.privacy import scrub

_TAG = re.compile(r"(<[^<>]*>)")
_WORDY_ATTRIBUTE = re.compile(r'(?:(?<= alt=")|(?<= title=")|(?<= href="))(?!data:)[^"]*')


def share_notebook(notebook: Any) -> None:
    notebook.metadata.pop("papermill", None)  # it holds the run's paths
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        cell.source = scrub(cell.source, every_path="injected-parameters" in cell.metadata.get("tags", []))
        for output in cell.outputs:
            for key in output.keys() & {"text", "evalue", "traceback"}:
                output[key] = scrub(output[key], True)
            for kind, text in output.get("data", {}).items():
                if kind.startswith("text/"):
                    output.data[kind] = _in_html(text) if kind == "text/html" else scrub(text, True)


def _in_html(markup: str) -> str:
    return "".join(
        _WORDY_ATTRIBUTE.sub(lambda text: scrub(text[0], True), part) if index % 2 else scrub(part, True)
        for index, part in enumerate(_TAG.split(markup))
    )


def share_results(folder: Path, command: str) -> None:
    """Rewrite what the notebooks kept, as JSON and as CSV."""
    for path in folder.glob("*.json"):
        kept = load(path)
        if not kept.header.get("recorded"):
            kept.header["command"] = command
        store(Results(scrub(kept, True), environment=kept.environment, header=scrub(kept.header, True)), path)
