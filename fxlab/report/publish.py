"""Move a finished report into place. It deletes nothing, and replaces only files that fxlab wrote."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import tempfile
from collections.abc import Iterable, Iterator
from datetime import datetime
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


@contextlib.contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """A folder to build a report in. Any that a killed report has left are removed first."""
    folder.mkdir(parents=True, exist_ok=True)
    for left in folder.glob(".building-*"):
        owner = left.name.split("-")[1]
        if owner == str(os.getpid()) or not Path("/proc", owner).exists():
            shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f".building-{os.getpid()}-", dir=folder.absolute()) as staging:
        yield Path(staging)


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


def publish(
    staging: Path, folder: Path, shown: list[Executed], results: dict[str, str], single_file: bool
) -> None:
    """Move the files in `staging` to `folder`, and remember the pages `shown` and the `results` for later.

    `staging` is on the same disk, so each move is a rename, and all of them take a moment.
    """
    names = {path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()}
    try:
        refuse_to_overwrite(folder, names)
    except FxlabError as error:
        kept = shutil.copytree(
            staging, tempfile.mkdtemp(prefix="new-report-", dir=folder), dirs_exist_ok=True
        )
        raise FxlabError(f"{error}. The new report is in {kept}") from error
    earlier, index = _manifest(folder), folder / "index.html"
    pages = {page["name"]: page for page in [*earlier.get("pages", []), *map(vars, shown)]}
    manifest = {
        "files": sorted(names | ours(folder)),
        # A single file links to no page, so it cannot stand in for an index that does.
        "in_index": [f"#{page.name}" if single_file else page.name for page in shown],
        "pages": list(pages.values()),
        "results": earlier.get("results", {}) | results,
    }
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        write_atomically(folder / MANIFEST, json.dumps(manifest))
        # The old index stays, under another name, unless the new one is known to show all that it did.
        if index.exists() and not set(earlier.get("in_index", [None])) <= set(manifest["in_index"]):
            index.rename(index.with_stem(f"index-{datetime.now():%Y%m%d-%H%M%S-%f}"))
        for name in sorted(names, key=lambda name: name == "index.html"):
            (folder / name).parent.mkdir(exist_ok=True)
            (staging / name).replace(folder / name)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
