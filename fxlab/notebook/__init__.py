"""What the notebooks are written with. It changes with them, and is not part of the public interface."""

from ..paths import FOR_OLDER_NOTEBOOKS

__path__.append(FOR_OLDER_NOTEBOOKS)
