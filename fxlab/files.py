"""Write files so that a crash or a full disk cannot leave half of them."""

import os
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never part of either."""
    write_together({path: text})


def write_together(texts: dict[Path, str]) -> None:
    """Write each path's text. No file is replaced until all of them are on the disk."""
    partials = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in texts}
    try:
        for path, partial in partials.items():
            with partial.open("w", encoding="utf-8", newline="") as file:
                file.write(texts[path])
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path)
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
