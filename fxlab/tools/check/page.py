"""`fxlab check -o DIR`: a check's result as one HTML page, for someone who was not there."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path

from markupsafe import Markup

from ... import __version__
from ...errors import FxlabError, file_errors
from ...files import write_atomically
from ...pages.templating import GENERATOR, templates
from ...results import Results
from ...results.privacy import scrub
from ..watch import explanations, wording
from . import display, verdicts

RELATIVE_FOLDERS = r"(?<![^\s='])(?:[\w.+@-]+/)+"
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
    """Write check.html and check.json for the check `results` into `folder`, and return the page's path."""
    display.require_finished(results)
    require_room(folder := Path(folder).expanduser())
    header = scrub({**results.header, "kind": "check"}, True)
    shared = Results(scrub([*results], True), environment=results.environment, header=header, recorded=True)
    # The command's words are often relative paths, which may start anywhere under the home directory.
    shared[0]["job"] = re.sub(RELATIVE_FOLDERS, "…/", shared[0].job)
    shared.header["command"] = re.sub(RELATIVE_FOLDERS, "…/", shared.command)
    shared.save(folder / "check.json")
    steps = list(shared[0].advice)
    if any("import fxlab.guard" in step for step in steps):
        steps.insert(0, explanations.GET_FXLAB.format(version=__version__))
    text = (
        templates()
        .get_template("job.html")
        .render(
            result=shared[0],
            answer=verdicts.ANSWERS.get(
                shared[0].verdict, "This run was only watched, so it has no verdict."
            ),
            method=explanations.METHOD,
            findings=Markup(display.findings_as_html(shared[0])),
            steps=steps,
            own_guard=wording.own_guard(shared[0]),
            version=__version__,
            timelines=[Markup(plot.as_html(with_narrow=True)) for plot in display.timeline_plots(shared)],
            provenance=shared.provenance,
            command=shared.command,
        )
    )
    write_atomically(folder / "check.html", text)
    return folder / "check.html"
