"""Find the notebooks, and start Jupyter on this environment's own interpreter."""

from __future__ import annotations

import json
import os
import shutil
import sys
from pathlib import Path

from ..errors import FxlabError, file_errors
from ..files import write_atomically
from ..paths import PACKAGE, cache, shipped
from ..results.showing import say

FIRST_PAGE = "00_findings.ipynb"
# The shipped notebooks by number, in the order in which their "Next" links lead through them.
GROUPS = {
    "The short path": ("00", "01", "02", "03", "07", "06"),
    "Further": ("04", "05", "09", "11", "13", "12"),
    "Tools for your own job": ("08", "10"),
}


def shipped_notebooks() -> list[Path]:
    return sorted(shipped("notebooks").glob("[0-9]*.ipynb"))


def find_notebooks(names: list[str]) -> list[Path]:
    """Each name is a file, a shipped notebook's name, or its number."""
    known, found = shipped_notebooks(), []
    for name in names:
        matches = [path for path in known if name in (path.name, path.stem) or name.zfill(2) == path.stem[:2]]
        if name.endswith(".ipynb") and Path(name).is_file():
            matches = [Path(name).resolve()]
        if not matches:
            raise FxlabError(
                f"unknown notebook {name!r}; choose from: {', '.join(path.stem for path in known)}"
            )
        found += matches
    found = list(dict.fromkeys(found))
    stems = ["index", *(path.stem for path in found)]
    if clashes := {stem for stem in stems if stems.count(stem) > 1}:
        raise FxlabError(f"two pages would both be called {min(clashes)}.html; rename a notebook")
    return found or known


def use_own_kernel() -> None:
    """Make `python3` mean this interpreter, whatever kernel the user has registered under that name."""
    folder = cache() / "jupyter" / sys.prefix.strip(os.sep).replace(os.sep, "-")
    spec = {
        "argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": "Python 3 (fxlab)",
        "language": "python",
    }
    (folder / "kernels" / "python3").mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "kernels" / "python3" / "kernel.json", json.dumps(spec))
    os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("JUPYTER_PATH")]))


def open_lab(folder: Path | None, jupyter_options: list[str]) -> int:
    import jupyterlab  # noqa: F401 - a clear message now, if it is missing

    installed = shipped("notebooks").is_relative_to(PACKAGE)
    folder = folder or (Path("fxlab-notebooks") if installed else shipped("notebooks"))
    with file_errors(f"cannot put the notebooks in {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        for notebook in shipped_notebooks():
            if not (folder / notebook.name).exists():
                shutil.copyfile(notebook, folder / notebook.name)
    use_own_kernel()
    say(f"the notebooks are in {folder.resolve()}")
    place = [f"--ServerApp.root_dir={folder.resolve()}", f"--LabApp.default_url=/lab/tree/{FIRST_PAGE}"]
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *place, *jupyter_options])
