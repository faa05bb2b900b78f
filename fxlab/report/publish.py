"""Move a finished report into place without touching anything that fxlab did not write."""

from __future__ import annotations

import json
import signal
from collections.abc import Iterable
from pathlib import Path

from ..errors import FxlabError
from ..paths import write_atomically

MANIFEST = ".fxlab-report.json"


def ours(folder: Path) -> set[str]:
    """The files that the last report put here."""
    try:
        listed = json.loads((folder / MANIFEST).read_text())["files"]
    except (OSError, ValueError, KeyError, TypeError):
        return set()
    return {name for name in listed if (folder / name).resolve().is_relative_to(folder.resolve())}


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


def publish(staging: Path, folder: Path) -> None:
    """`staging` is on the same disk, so each move is a rename, and all of them take a moment."""
    names = {path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()}
    refuse_to_overwrite(folder, names)
    previous = ours(folder)
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        write_atomically(folder / MANIFEST, json.dumps({"files": sorted(names | previous)}))
        for name in sorted(names, key=lambda name: name == "index.html"):
            (folder / name).parent.mkdir(exist_ok=True)
            (staging / name).replace(folder / name)
        for name in previous - names:
            (folder / name).unlink(missing_ok=True)
        write_atomically(folder / MANIFEST, json.dumps({"files": sorted(names)}))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
