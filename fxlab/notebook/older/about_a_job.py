"""Imported as fxlab.report.about_a_job."""

from fxlab.tools.check.page import write

__all__ = ["write"]
