"""Find the notebooks, and start Jupyter on this environment's own interpreter."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from ..errors import FxlabError, file_errors
from ..paths import PACKAGE, shipped
from ..results.showing import say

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
    known = shipped_notebooks()
    found: dict[str, Path] = {}
    for name in names:
        path = next((p for p in known if name in (p.name, p.stem) or name.zfill(2) == p.stem[:2]), None)
        if name.endswith(".ipynb") and Path(name).is_file():
            path = Path(name).resolve()
        if path is None:
            raise FxlabError(f"unknown notebook {name!r}; choose from: {', '.join(p.stem for p in known)}")
        if path.stem == "index" or found.setdefault(path.stem, path) != path:
            raise FxlabError(f"two pages would both be called {path.stem}.html; rename a notebook")
    return list(found.values()) or known


def use_own_kernel() -> None:
    """Make `python3` mean this interpreter, whatever kernel the user has registered under that name.

    Jupyter takes the plain `python` in our kernel.json for the interpreter that it is running on itself.
    """
    folder = f"{PACKAGE}/report/jupyter_path"
    os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("JUPYTER_PATH")]))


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
    place = [f"--ServerApp.root_dir={folder.resolve()}", "--LabApp.default_url=/lab/tree/00_findings.ipynb"]
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *place, *jupyter_options])
