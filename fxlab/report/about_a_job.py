"""`fxlab check -o DIR`: the check's notebook as one HTML file."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from ..errors import FxlabError, file_errors
from ..paths import write_atomically
from ..privacy import scrub
from ..results import RESULTS_VARIABLE, Results
from ..showing import say
from .execute import execute
from .jupyter import find_notebooks, use_own_kernel
from .pages import GENERATOR, templates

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


def write(results: Results, folder: Path) -> None:
    require_room(folder)
    shared = Results(
        scrub([*results], True), environment=results.environment, header=scrub(results.header, True)
    )
    shared.save(record := (folder / "check.json").absolute())
    use_own_kernel()
    with tempfile.TemporaryDirectory(prefix="fxlab-page-") as scratch:
        os.environ[RESULTS_VARIABLE] = scratch
        page = execute(find_notebooks(["10"])[0], {"record": str(record)}, Path(scratch), progress_bar=False)
    if page.error:
        raise FxlabError(f"the check is in {record}, but its page failed: {page.error}")
    text = templates().get_template("job.html").render(page=page, result=shared[0], command=shared.command)
    write_atomically(folder / "check.html", text)
    say(f"open {folder / 'check.html'}")
