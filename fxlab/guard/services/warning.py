"""How the guard tells the user that it cannot keep a promise."""

import functools
import sys
import warnings


def warn(problem: str) -> None:
    """Issue a RuntimeWarning about the `problem`, without ever raising."""
    show(RuntimeWarning(f"fxlab.guard: {problem}"))


def show(warning: Warning) -> None:
    """Issue the `warning`, or print it: -W error must not fail a program that works without the guard."""
    try:
        warnings.warn(warning, stacklevel=1)
    except Warning:
        print(f"{type(warning).__name__}: {warning}", file=sys.stderr)


# Python's own "once" would not do, since each compile makes it forget what it has shown.
warn_once = functools.cache(warn)
