"""Why torch.compile breaks under threads, and how to fix it. Names load on first use."""

import importlib
from typing import Any

__version__ = "0.4.0"
__all__ = ["FxlabError", "bench", "guard", "load", "matrix", "plots", "run", "source", "triage"]

_HOMES = {
    "FxlabError": "errors",
    "bench": "experiment.throughput",
    "load": "results",
    "matrix": "experiment.races",
    "run": "experiment.races",
    "triage": "tools.triage",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
