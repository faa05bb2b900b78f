"""The one-line fix, fxlab.guard.

Some of its patches can be left out, to see what each one is for.
"""

from collections.abc import Sequence

from .. import guard
from ..errors import require_choice


def patch(only: Sequence[str] | None = None, without: str | None = None) -> None:
    names = list(guard.status())
    for name in [*(only or []), *([without] if without else [])]:
        require_choice("patch", name, names)
    guard._install([name for name in names if name != without and (only is None or name in only)])
    if refused := [
        f"{name} ({why})" for name, (state, why) in guard.status().items() if state == "cannot apply"
    ]:
        raise RuntimeError(f"cannot apply {', '.join(refused)}")
