"""`fxlab check -o DIR`: a check's result as one HTML page, for someone who was not there."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from markupsafe import Markup

from ... import __version__
from ...errors import FxlabError, file_errors
from ...files import write_together
from ...pages.templating import GENERATOR, templates
from ...results import Results
from ...results.privacy import without_escape_codes
from . import explanations, notebook, text, verdicts

MARKS = {"check.html": GENERATOR, "check.json": '"kind": "check"'}


def require_room(folder: Path) -> None:
    with file_errors(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        for name, mark in MARKS.items():
            if (path := folder / name).exists() and mark.encode() not in path.read_bytes()[:400]:
                raise FxlabError(
                    f"{path} was not written by fxlab; move it, or choose another folder with -o"
                )


def write(results: Results, folder: str | os.PathLike[str]) -> Path:
    """Write check.html and check.json for the check `results` into `folder`, and return the page's path.

    They hold all of `results`, so pass it through `for_sending` first to leave the private parts out.
    """
    notebook.require_finished(results)
    require_room(folder := Path(folder).expanduser())
    header = {**results.header, "kind": "check"}
    saved = Results(results, environment=results.environment, header=header, recorded=True)
    result = saved[0]
    steps = list(result.advice)
    if any("import fxlab.guard" in step for step in steps):
        steps.insert(0, explanations.GET_FXLAB.format(version=__version__))
    template = templates().get_template("job.html")
    markup = template.render(
        result=result,
        answer=verdicts.ANSWERS.get(result.verdict, "This run was only watched, so it has no verdict."),
        method=explanations.METHOD,
        steps=steps,
        text=text,
        version=__version__,
        timelines=[Markup(plot.as_html(with_narrow=True)) for plot in notebook.timeline_plots(saved)],
        provenance=saved.provenance,
    )
    page = folder / "check.html"
    with file_errors(f"cannot write to {folder}"):
        write_together({page: without_escape_codes(markup), folder / "check.json": saved.to_json()})
    return page
