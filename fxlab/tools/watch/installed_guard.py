"""Which guard this process has, whoever installed it, and from whichever copy of its folder."""

import sys
from typing import Any

from ...guard import _FIRST_COPY

OPTIONS = ("own_rng", "release_gil")


def is_patched(patch: str) -> bool:
    return patch in installed_guard().get("patches", ())


def installed_guard() -> dict[str, Any]:
    """Return its package, its patches and its options; or nothing, if no guard is installed."""
    package = sys.modules.get(_FIRST_COPY)  # every release keeps itself there
    states = {patch: status.state for patch, status in package.status().items()} if package else {}
    if not package or set(states.values()) == {"not installed"}:
        return {}
    applied = [patch for patch, state in states.items() if state == "applied"]
    return {
        "package": package.__name__,
        "patches": [patch for patch in applied if patch not in OPTIONS],
        "options": [option for option in applied if option in OPTIONS],
        "missing": [patch for patch, state in states.items() if state not in ("applied", "not needed")],
    }
