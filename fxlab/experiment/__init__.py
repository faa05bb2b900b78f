"""The investigation's experiments. The files here run in the caller; the folders run in a child process."""

from ..paths import FOR_OLDER_NOTEBOOKS

__path__.append(FOR_OLDER_NOTEBOOKS)
