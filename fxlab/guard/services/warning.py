"""How the guard tells the user that it cannot keep a promise."""

import sys
import warnings

_said: set[str] = set()


def warn(problem: str) -> None:
    """Issue a RuntimeWarning about the `problem`, without ever raising."""
    try:
        warnings.warn(f"fxlab.guard: {problem}", RuntimeWarning, stacklevel=1)
    except RuntimeWarning as warning:  # -W error must not fail a program that works without the guard
        print(f"RuntimeWarning: {warning}", file=sys.stderr)


def warn_once(problem: str) -> None:
    """Like warn(). Python's own "once" would not do, since each compile makes it forget what it has shown."""
    if problem not in _said:
        _said.add(problem)
        warn(problem)
