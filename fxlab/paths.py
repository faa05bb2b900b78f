"""Where fxlab's own files are, in a checkout or an installed wheel, and where it keeps its cache."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def shipped(folder: str) -> Path:
    """`notebooks` or `data`: inside the package when installed, beside it in a checkout."""
    return PACKAGE / folder if (PACKAGE / folder).is_dir() else PACKAGE.parent / folder


def cache() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FXLAB_CACHE") or base / "fxlab").absolute()


def kernel_cache(torch_build: str, intra_op_threads: int) -> str:
    # A kernel cached under one thread count corrupts memory under another.
    return str(cache() / "inductor" / f"{torch_build}-threads{intra_op_threads}")
