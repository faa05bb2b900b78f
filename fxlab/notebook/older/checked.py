"""Imported as fxlab.notebook.checked."""

from fxlab.tools.check.display import findings, timelines, verdict

__all__ = ["findings", "timelines", "verdict"]
