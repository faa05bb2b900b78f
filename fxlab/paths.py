"""Where fxlab's own files are, in a checkout or an installed wheel."""

import functools
import hashlib
import os
import re
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def shipped(folder: str) -> Path:
    """`notebooks` or `data`: inside the package when installed, beside it in a checkout."""
    return PACKAGE / folder if (PACKAGE / folder).is_dir() else PACKAGE.parent / folder


@functools.cache
def guard_hash() -> str:
    """Tells one version of the guard's code from another. Docstrings and comment lines do not count."""
    text = "".join(path.read_text("utf-8") for path in sorted((PACKAGE / "guard").glob("*.py")))
    return hashlib.sha256(re.sub(r'(?ms)^ *(""".*?"""|#.*?)\n', "", text).encode()).hexdigest()[:16]


def cache() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FXLAB_CACHE") or base / "fxlab").absolute()


def kernel_cache(torch_build: str, intra_op_threads: int) -> str:
    # A kernel cached under one thread count corrupts memory under another.
    return str(cache() / "inductor" / f"{torch_build}-threads{intra_op_threads}")


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never part of either."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
