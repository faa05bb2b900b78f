"""Move a finished report into place without touching anything that fxlab did not write."""

from __future__ import annotations

import json
import signal
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import nbformat

from ..errors import FxlabError
from ..files import write_atomically
from .execute import Executed

MANIFEST = ".fxlab-report.json"


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / MANIFEST).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def pageless(folder: Path) -> list[str]:
    """Pages of an older fxlab's report, which kept nothing to draw them from again."""
    known = {"index", *(page["name"] for page in _manifest(folder).get("pages", []))}
    return sorted(name for name in ours(folder) if name.endswith(".html") and name[:-5] not in known)


def ours(folder: Path) -> set[str]:
    """The files that the last report put here."""
    listed = _manifest(folder).get("files", [])
    return {name for name in listed if (folder / name).resolve().is_relative_to(folder.resolve())}


def earlier_report(folder: Path, results: Path) -> list[Executed]:
    """The last report's pages. Its results go into `results`, as recordings, unless made again there."""
    manifest = _manifest(folder)
    for name, text in manifest.get("results", {}).items():
        if not (path := results / Path(name).name).exists():
            path.write_text(json.dumps({**json.loads(text), "recorded": True}))
    pages = manifest.get("pages", [])
    for page in pages:  # an older fxlab left the run's paths there
        page["notebook"]["metadata"].pop("papermill", None)
    return [Executed(Path(p["name"]).name, nbformat.from_dict(p["notebook"]), p["error"], 0) for p in pages]


def refuse_to_overwrite(folder: Path, names: Iterable[str]) -> None:
    for place in (folder, folder / "results"):
        if place.exists() and not place.is_dir():
            raise FxlabError(f"{place} is a file; the report needs a folder there")
    written = ours(folder)
    for name in names:
        if name not in written and (folder / name).exists():
            raise FxlabError(
                f"{folder / name} was not written by fxlab; move it, or choose another folder with -o"
            )


def publish(staging: Path, folder: Path, contents: dict[str, Any], tidy: bool) -> None:
    """`staging` is on the same disk, so each move is a rename, and all of them take a moment."""
    names = {path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()}
    refuse_to_overwrite(folder, names)
    previous = ours(folder)
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        write_atomically(folder / MANIFEST, json.dumps({"files": sorted(names | previous), **contents}))
        for name in sorted(names, key=lambda name: name == "index.html"):
            (folder / name).parent.mkdir(exist_ok=True)
            (staging / name).replace(folder / name)
        if tidy:
            for name in previous - names:
                (folder / name).unlink(missing_ok=True)
            write_atomically(folder / MANIFEST, json.dumps({"files": sorted(names), **contents}))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
