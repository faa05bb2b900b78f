"""Take home directories, install locations and the host name out of text that will be shared."""

import re
import socket
from pathlib import Path
from typing import Any

from .paths import PACKAGE

_LIBRARY_ROOT = re.compile(
    r"(?<![\w/.~])~?/[^\s\"'<>\x1b]*?/(?:(?:site|dist)-packages|lib/python3\.\d+(?!\d|/\w+-packages))/"
)
_PACKAGE_LINK = re.compile(r"/[^\s\"'<>\x1b]*/fxlab-\w+/path/")
_ANY_HOME = re.compile(r"(?<![\w/.])/(?:home|Users)/[^/\s\"'<>]+")


def scrub(value: Any) -> Any:
    """The same strings, lists and dicts, with private parts shortened."""
    if isinstance(value, dict):
        return {key: scrub(item) for key, item in value.items()}
    if isinstance(value, list):
        return [scrub(item) for item in value]
    if not isinstance(value, str):
        return value
    if "/" in value:
        value = _PACKAGE_LINK.sub("", _LIBRARY_ROOT.sub("", value.replace(f"{PACKAGE}/", "fxlab/")))
        if len(home := str(Path.home())) > 1:
            value = re.sub(rf"{re.escape(home)}(?![\w-])", "~", value)
        value = _ANY_HOME.sub("~", value)
    host = socket.gethostname()
    for name in (host, host.partition(".")[0]):
        if name in value and name != "localhost":
            value = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "HOST", value)
    return value
