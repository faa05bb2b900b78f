"""Run the notebooks, and turn them into pages that can be mailed."""

from ..paths import FOR_OLDER_NOTEBOOKS

__path__.append(FOR_OLDER_NOTEBOOKS)
