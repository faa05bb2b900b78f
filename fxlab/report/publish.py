"""Put a finished report in place. It deletes nothing, and replaces only files that fxlab wrote."""

from __future__ import annotations

import json
import shutil
import signal
import tempfile
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import nbformat

from ..errors import FxlabError
from ..files import write_together
from .execute import Executed

MANIFEST = ".fxlab-report.json"


def _manifest(folder: Path) -> dict[str, Any]:
    """What the reports so far have left in `folder`. Of an index that it does not list, nothing is known."""
    unknown = {"files": [], "in_index": [None], "pages": [], "results": {}}
    try:
        return unknown | json.loads((folder / MANIFEST).read_text())
    except (OSError, ValueError, TypeError):
        return unknown


def _ours(folder: Path) -> set[str]:
    listed = _manifest(folder)["files"]
    return {name for name in listed if (folder / name).resolve().is_relative_to(folder.resolve())}


def earlier_report(folder: Path, results: Path) -> list[Executed]:
    """The last report's pages. Its results go into `results`, as recordings, unless made again there."""
    manifest = _manifest(folder)
    for name, text in manifest["results"].items():
        if not (path := results / Path(name).name).exists():
            path.write_text(json.dumps({**json.loads(text), "recorded": True}))
    pages = nbformat.from_dict(manifest["pages"])
    return [Executed(Path(page.name).name, page.notebook, page.error) for page in pages]


def refuse_to_overwrite(folder: Path, names: Iterable[str]) -> None:
    for place in (folder, folder / "results"):
        if place.exists() and not place.is_dir():
            raise FxlabError(f"{place} is a file; the report needs a folder there")
    written = _ours(folder)
    for name in names:
        if name not in written and (folder / name).exists():
            raise FxlabError(
                f"{folder / name} was not written by fxlab; move it, or choose another folder with -o"
            )


def publish(
    files: dict[str, str], folder: Path, shown: list[Executed], results: dict[str, str], single_file: bool
) -> None:
    """Write the texts of `files` under `folder`, and remember the pages `shown` and their `results`."""
    try:
        refuse_to_overwrite(folder, files)
    except FxlabError as error:
        elsewhere = tempfile.mkdtemp(prefix="new-report-", dir=folder)
        _write(files, Path(elsewhere))
        raise FxlabError(f"{error}. The new report is in {elsewhere}") from error
    earlier, index = _manifest(folder), folder / "index.html"
    # A single file links to no page, so it cannot stand in for an index that does.
    in_index = [f"#{page.name}" if single_file else page.name for page in shown]
    # The old index stays, under another name, unless the new one is known to show all that it did.
    if index.exists() and not set(earlier["in_index"]).issubset(in_index):
        shutil.copy2(index, index.with_stem(f"index-{datetime.now():%Y%m%d-%H%M%S-%f}"))
    pages = {page["name"]: page for page in [*earlier["pages"], *map(vars, shown)]}
    manifest = {
        "files": sorted(_ours(folder).union(files)),
        "in_index": in_index,
        "pages": list(pages.values()),
        "results": earlier["results"] | results,
    }
    _write({MANIFEST: json.dumps(manifest), **files}, folder)


def _write(files: dict[str, str], folder: Path) -> None:
    """All of them or none: Ctrl-C is ignored for the moment that this takes."""
    texts = {folder / name: text for name, text in files.items()}
    for path in texts:
        path.parent.mkdir(exist_ok=True)
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        write_together(texts)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
