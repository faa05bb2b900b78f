"""Pictures of results. Each function returns a matplotlib Figure that shows in Jupyter, with alt text."""

from .grids import grid
from .lanes import timeline
from .speed import throughput

__all__ = ["grid", "throughput", "timeline"]
