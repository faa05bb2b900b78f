"""Shorten the paths and hide the host name in experiments' results and a report's outputs.

This is for text that fxlab's own notebooks print. It cannot find a secret, so what is made from a user's job
leaves things out instead: see tools/check/sending.py.
"""

import functools
import re
import socket
from pathlib import Path
from typing import Any

from ..paths import PACKAGE

_LIBRARY_ROOT = re.compile(
    r"(?<![\w/.~])~?/[^\s\"'<>\x1b]*?/(?:(?:site|dist)-packages|lib/python3\.\d+(?!\d|/\w+-packages))/"
)
_PACKAGE_LINK = re.compile(r"/[^\s\"'<>\x1b]*/fxlab-\w+/path/")
_ANY_HOME = re.compile(r"(?<![\w/.])/(?:home|Users)/[^/\s\"'<>]+")
_ANY_FOLDER = re.compile(r"(?:(?<![\w/.~<…)\]}-])|(?<=\dm))(?:/[\w.+@-]+)+(?=/[\w.+@-])")
# Up to a file's name, past folders that may have spaces in theirs; or the whole path, if it names no file.
_UNDER_HOME = re.compile(r"~(?:/[^/\n\"'<>:~.]+(?=/)|/[\w.+@-]+(?=/))*(?:(?=/[\w+@ -]+\.\w)|(?:/[\w.+@-]*)+)")
_ESCAPE_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BEFORE_A_HOST = r"(?i:@|//|\b(?:host(?:name)?|node|machine)\W{1,4})"


def scrub(value: Any, every_path: bool = False) -> Any:
    """The same strings, lists and dicts, with private parts shortened. `every_path` keeps only file names."""
    if isinstance(value, dict):
        return {key: scrub(item, every_path) for key, item in value.items()}
    if isinstance(value, list):
        return [scrub(item, every_path) for item in value]
    if not isinstance(value, str):
        return value
    if "/" in value:
        value = _PACKAGE_LINK.sub("", _LIBRARY_ROOT.sub("", value.replace(f"{PACKAGE}/", "fxlab/")))
        if len(home := str(Path.home())) > 1:
            value = re.sub(rf"{re.escape(home)}(?![\w-])", "~", value)
        value = _ANY_HOME.sub("~", value)
        if every_path:
            value = _ANY_FOLDER.sub("…", _UNDER_HOME.sub("…", value))
    host = socket.gethostname()
    for name in (host, host.partition(".")[0]):
        if name in value and name != "localhost":
            before = _BEFORE_A_HOST if _is_our_word(name) else r"(?<![\w-])"
            value = re.sub(rf"({before}){re.escape(name)}(?![\w-])", r"\1HOST", value)
    return value


def without_escape_codes(text: str) -> str:
    """Drop colours, and spell out any other character that a terminal would obey."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _ESCAPE_CODE.sub("", text))


@functools.cache
def _is_our_word(name: str) -> bool:
    """A host called `lab` or `guard` is hidden only where the text says that it is a host."""
    word = re.compile(rf"(?<![\w-]){re.escape(name)}(?![\w-])")
    return name.isdigit() or any(word.search(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py"))
