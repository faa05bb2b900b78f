"""Drop torch.compile."""

from collections.abc import Callable
from typing import Any


def wrap(compiled: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    return plain
