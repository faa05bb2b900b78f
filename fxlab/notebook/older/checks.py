"""Imported as fxlab.experiment.checks."""

from fxlab.tools.check.runs import open_record

__all__ = ["open_record"]
