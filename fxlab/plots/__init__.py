"""Pictures of results. Each function returns a matplotlib Figure that shows in Jupyter, with alt text."""

from ..paths import FOR_OLDER_NOTEBOOKS
from .grids import grid
from .lanes import timeline
from .speed import throughput

__all__ = ["grid", "throughput", "timeline"]
__path__.append(FOR_OLDER_NOTEBOOKS)
