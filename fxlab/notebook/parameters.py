"""Check a notebook's parameters, which papermill passes through unchecked."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ..errors import FxlabError, require_choice
from ..experiment.dflash.settings import DEVICES, PROFILES


def validate(given: Mapping[str, Any]) -> None:
    require_choice("profile", given["profile"], PROFILES)
    require_choice("device", given["device"], DEVICES)
    for name, value in given.items():
        if not isinstance(value, str | os.PathLike):
            hint = " (papermill turns 2.10 into 2.1; write 2.10.0, or pass it with -r)" * isinstance(
                value, float
            )
            raise FxlabError(f"{name} must be text, not {value!r}{hint}")
