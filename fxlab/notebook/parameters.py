"""Check a notebook's parameters, which papermill passes through unchecked."""

from __future__ import annotations

import ast
import difflib
import os
from collections.abc import Collection, Mapping
from typing import Any

from ..errors import FxlabError, require_choice
from ..experiment.dflash.settings import DEVICES, PROFILES
from ..processes.interpreters import full_version

INJECTED_HEADER = "# Parameters\n"


def validate(given: Mapping[str, Any]) -> None:
    _reject_misspelt(given)
    require_choice("profile", given["profile"], PROFILES)
    require_choice("device", given["device"], DEVICES)
    for name, value in given.items():
        if not isinstance(value, str | os.PathLike):
            hint = " (papermill turns 2.10 into 2.1; write 2.10.0, or pass it with -r)" * isinstance(
                value, float
            )
            raise FxlabError(f"{name} must be text, not {value!r}{hint}")
    if given["torch_version"]:
        try:
            full_version(given["torch_version"])
        except FxlabError as error:
            raise FxlabError(f"torch_version: {error}") from None


def _reject_misspelt(known: Collection[str]) -> None:
    """Papermill only warns about an unknown name. Its injected cell is the one that ran just before ours."""
    from IPython import get_ipython

    shell = get_ipython()
    cells = shell.user_ns.get("In", []) if shell else []
    if len(cells) < 2 or not cells[-2].startswith(INJECTED_HEADER):
        return
    for node in ast.walk(ast.parse(cells[-2])):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id not in known:
            hint = "".join(
                f" Did you mean {close!r}?" for close in difflib.get_close_matches(node.id, known, 1)
            )
            raise FxlabError(f"unknown parameter {node.id!r}; this notebook takes: {', '.join(known)}.{hint}")
