"""The one-line fix, fxlab.guard.

Some of its patches can be left out, to see what each one is for.
"""

from collections.abc import Sequence

from .. import guard


def patch(only: Sequence[str] | None = None, without: str | None = None, **options: bool) -> None:
    guard.install(only=only, skip=without or (), strict=True, **options)
