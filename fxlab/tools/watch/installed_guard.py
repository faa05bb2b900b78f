"""Which guard this process has, whoever installed it, and from whichever copy of its folder."""

import sys
from typing import Any

OPTIONS = ("own_rng", "release_gil")


def is_patched(patch: str) -> bool:
    return patch in installed_guard().get("patches", ())


def installed_guard() -> dict[str, Any]:
    """Return its package, its patches and its options; or nothing, if no guard is installed."""
    for name in [
        name.removesuffix(".rewriting") for name in list(sys.modules) if name.endswith(".rewriting")
    ]:
        # Only the copy that did the patching has anything here.
        if getattr(package := sys.modules.get(name), "_status", None) and package:
            states = {patch: status.state for patch, status in package.status().items()}
            applied = [patch for patch, state in states.items() if state == "applied"]
            return {
                "package": name,
                "patches": [patch for patch in applied if patch not in OPTIONS],
                "options": [option for option in applied if option in OPTIONS],
                "missing": [
                    patch for patch, state in states.items() if state not in ("applied", "not needed")
                ],
            }
    return {}
