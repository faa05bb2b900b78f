"""A check's result as one HTML page, for someone who was not there: in a file, or in a notebook."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from IPython.display import HTML

from ... import __version__, plots
from ...errors import FxlabError, file_errors
from ...files import write_together
from ...pages.templating import GENERATOR, templates
from ...plots.style import Plot
from ...results import Results
from ...results.privacy import without_escape_codes
from ...results.showing import without_math
from . import explanations, text
from .sending import for_sending

MARKS = {"check.html": GENERATOR, "check.json": '"kind": "check"'}


def require_room(folder: Path) -> None:
    """Raise unless a page can be written into `folder` with nobody's file replaced."""
    with file_errors(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        for name, mark in MARKS.items():
            if (path := folder / name).exists() and mark.encode() not in path.read_bytes()[:400]:
                raise FxlabError(
                    f"{path} was not written by fxlab; move it, or choose another folder with -o"
                )


def write(found: Results, folder: str | os.PathLike[str], include_private: bool = False) -> Path:
    """Write check.html and check.json for the check `found` into `folder`, and return the page's path.

    They leave out whatever the job named or printed, unless `include_private` is true.
    """
    sent = contents(found, include_private)
    require_room(folder := Path(folder).expanduser())
    sent = Results(sent, environment=sent.environment, header=sent.header | {"kind": "check"}, recorded=True)
    texts = {folder / "check.html": _render("job.html", sent), folder / "check.json": sent.to_json()}
    with file_errors(f"cannot write to {folder}"):
        write_together(texts)
    return folder / "check.html"


def show(found: Results, include_private: bool = False) -> HTML:
    """Return the page that write() makes of the check `found` with `include_private`, for a notebook."""
    return HTML(without_math(_render("check.html", contents(found, include_private))))


def contents(found: Results | None, include_private: bool = False) -> Results:
    """Return what a page holds of the check `found`, which is all of it only with `include_private`."""
    if not found:
        raise FxlabError("there is no check to show: the cell that runs the job has not finished")
    return found if include_private else for_sending(found)


def _render(template: str, found: Results) -> str:
    names = {"say": explanations, "text": text, "version": __version__, "timelines": list(timelines(found))}
    return without_escape_codes(templates().get_template(template).render(found=found, **names))


def timelines(found: Results) -> Iterator[Plot]:
    """Draw what each thread did in each run of the check `found`, around that run's first finding."""
    for name, run in found[0].runs.items():
        findings = [each["what"] for each in found[0].findings if each["run"] == name]
        outcome = f"{len(findings) or 'no'} finding{'s' * (len(findings) > 1)}"
        if not findings and (run.get("ending") or any(e["kind"] == "error" for e in run["timeline"])):
            outcome = "it had errors, which the check cannot tie to a thread bug"
        if run["timeline"]:
            drawn = [{"timeline": run["timeline"], "torch": found[0].torch}]
            one = Results(drawn, environment=found.environment, header=found.header, recorded=found.recorded)
            yield plots.timeline(one, f"The {name} run: {outcome}", around=findings)
