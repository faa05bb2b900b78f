"""Turn a log of any size into numbered lines, skipping those that are far from any failure."""

import codecs
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from zipfile import ZipFile

BLOCK_SIZE = 1 << 18
MAX_LINE_CHARACTERS = 1 << 16
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]

# Every failure starts with a line that holds one of these.
_OPENERS = (
    "File ",
    "Error",
    "Traceback",
    "xception",
    "Python ",
    "(idle)",
    "___ ",
    "= FAILURES",
    "Detected that",
    "Timeout (",
    "hit config.",
    "__recompiles]",
)
_RELEASE = re.compile(r"(?i)torch(?:[ _.]*version[_'\"]*)?[ =:'\"-]{1,4}v?2\.(\d\d)\b")


class UnreadableLog(Exception):
    """The message names the cause."""


class LogFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.first_long_line: int | None = None
        self.ends_mid_line = False
        self.release: int | None = None  # 11 for torch 2.11, if the start of the log names one release

    def lines(self, wanted_until: Callable[[], int]) -> Iterator[tuple[int, str]]:
        """Yield each line that may open a failure, and each up to the line number that the caller wants.

        A carriage return ends a line too, but lines are numbered as `grep -n` numbers them.
        """
        number, start = 1, ""
        for block in self._whole_lines():
            if len(start) < BLOCK_SIZE:
                named = set(_RELEASE.findall(start := start + block))
                self.release = int(named.pop()) if len(named) == 1 else None
            openers = [re.escape(opener) for opener in _OPENERS if opener in block]
            if openers or number <= wanted_until():
                opens_a_failure = re.compile("|".join(openers)).search
                for here, line in enumerate(block.split("\n"), number):
                    if here <= wanted_until() or opens_a_failure(line):
                        yield from ((here, self._shortened(here, part)) for part in line.split("\r") if part)
            number += block.count("\n")
        if not start:
            raise UnreadableLog("the log is empty")

    def _shortened(self, number: int, line: str) -> str:
        if len(line) <= MAX_LINE_CHARACTERS:
            return line
        self.first_long_line = self.first_long_line or number
        return _ends_of(line, MAX_LINE_CHARACTERS // 2)

    def _whole_lines(self) -> Iterator[str]:
        """Regroup the text so that no line spans two blocks. An endless line keeps only its ends."""
        unfinished = ""
        for block in _text_of(self.path):
            if cut := max(block.rfind("\n"), block.rfind("\r")) + 1:
                yield unfinished + block[:cut]
                unfinished = ""
            unfinished += block[cut:]
            if len(unfinished) > 2 * MAX_LINE_CHARACTERS:
                unfinished = _ends_of(unfinished, MAX_LINE_CHARACTERS)
        self.ends_mid_line = True
        yield unfinished


def _ends_of(line: str, length: int) -> str:
    # An opener in the dropped part is kept, so that the line is still reported as too long.
    return " ".join([line[:length], *(opener for opener in _OPENERS if opener in line), line[-length:]])


def _text_of(path: str) -> Iterator[str]:
    """The text in blocks. We open the file ourselves, so that fsspec cannot take its path for a URL."""
    import charset_normalizer
    from fsspec.compression import compr  # type: ignore[import-untyped]
    from fsspec.utils import infer_compression  # type: ignore[import-untyped]

    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            packing = infer_compression(path)
            if packing == "zip" and len(ZipFile(file).namelist()) != 1:  # fsspec would read only the first
                raise ValueError("this zip does not hold exactly one file; unpack it, and name each log")
            unpacked = compr[packing](file, mode="r")
            head = unpacked.read(4096)
            match = charset_normalizer.from_bytes(head, cp_isolation=ENCODINGS).best()
            # No encoding matches a log that has one stray byte, so that alone does not make a file binary.
            if not match and b"\0" in head:
                raise ValueError("binary data, not a log. A packed log needs its suffix, such as .gz")
            blocks = itertools.chain([head], iter(lambda: unpacked.read1(BLOCK_SIZE), b""))
            for text in codecs.iterdecode(blocks, match.encoding if match else "utf_8", errors="ignore"):
                yield text.replace("\0", "")  # truncating a log that is being written leaves a run of these
    except Exception as error:  # each kind of archive has errors of its own
        raise UnreadableLog(str(getattr(error, "strerror", None) or error)) from error
