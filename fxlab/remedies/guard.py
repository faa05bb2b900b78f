"""The one-line fix, fxlab.guard.

It takes install()'s options, so patches can be left out, to see what each one is for.
"""

from typing import Any

from .. import guard


def patch(**options: Any) -> None:
    guard.install(strict=True, **options)
