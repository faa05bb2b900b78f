"""Where the watcher may write its record."""

import os
from pathlib import Path

from ..errors import FxlabError


def own_file(wanted: Path) -> Path:
    """This process's own file. Only an empty file or an earlier record may be written over."""
    path = wanted.absolute()
    rank = os.environ.get("RANK", "")
    if rank.isdigit() and os.environ.get("WORLD_SIZE", "1") != "1":  # torchrun gives all ranks one command
        path = path.parent / f"{path.stem}.rank{rank}{path.suffix}"
    try:
        if path.exists() and not _may_replace(path):
            raise FxlabError(f"--record would overwrite {path}, which is not a watch record; name a new file")
    except OSError as error:
        raise FxlabError(f"cannot use {path} for the record: {error.strerror}") from error
    return path


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(40)
    return not head or (head.startswith(b'{"format": ') and b'"kind": "watch"' in head)
