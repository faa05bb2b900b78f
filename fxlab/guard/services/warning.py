"""How the guard tells the user that it cannot keep a promise."""

import functools
import sys
import warnings


def warn(problem: str) -> None:
    """Issue a RuntimeWarning about the `problem`, without ever raising."""
    try:
        warnings.warn(f"fxlab.guard: {problem}", RuntimeWarning, stacklevel=1)
    except RuntimeWarning as warning:  # -W error must not fail a program that works without the guard
        print(f"RuntimeWarning: {warning}", file=sys.stderr)


# Python's own "once" would not do, since each compile makes it forget what it has shown.
warn_once = functools.cache(warn)
