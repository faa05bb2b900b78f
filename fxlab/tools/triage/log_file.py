"""Turn a log of any size into numbered lines, skipping those that are far from any failure."""

import codecs
import csv
import io
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any
from zipfile import ZipFile

from .line_patterns import clean

Line = tuple[int, str]

BLOCK_SIZE = 1 << 18
MAX_LINE_CHARACTERS = 1 << 16
_LONG_LINE = f"only the two ends of lines over {MAX_LINE_CHARACTERS} characters were read"

# Every failure, and every cause that is logged before one, starts with a line that holds one of these.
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
    "] Name: ",
)
_CONTROL_CODE = re.compile("[\x01-\x06\x0e-\x1a]")  # one character in seven of packed data
_ZIP_CLUTTER = re.compile(r"/$|^__MACOSX/|\.DS_Store$")
_RELEASE = re.compile(r"(?i)torch(?:[ _.]*version[_'\"]*)?[ =:'\"-]{1,4}v?2\.(\d\d)\b")


class LogFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.fault = ""  # why it could not be read to its end
        self.limits_hit: dict[str, int] = {}  # each with the first line that hit it
        self.cut_line = 0  # the last line, if it has no line end
        self._wanted_until, self._ends_mid_line = 0, False
        self.release = 0  # 11 for torch 2.11, if the start of the log names one release

    def read_to(self, number: int) -> None:
        """Skip no line up to this `number`."""
        self._wanted_until = max(self._wanted_until, number)

    def lines(self) -> Iterator[Line]:
        """Yield each line that may open a failure, and each that read_to() has asked for, cleaned.

        A carriage return ends a line too, but lines are numbered as `grep -n` numbers them.
        """
        number, start = 1, ""
        blocks = self._whole_lines()
        for block in self._out_of_csv(blocks) if re.search(r"(?i)\.csv(\.\w+)?$", self.path) else blocks:
            if len(start) < BLOCK_SIZE:
                named = set(_RELEASE.findall(start := start + block))
                self.release = int(named.pop()) if len(named) == 1 else 0
            openers = [re.escape(opener) for opener in _OPENERS if opener in block]
            if openers or number <= self._wanted_until:
                opens_a_failure = re.compile("|".join(openers)).search
                for here, line in enumerate(block.split("\n"), number):
                    if here <= self._wanted_until or opens_a_failure(line):
                        yield from self._cleaned(here, line)
            number += block.count("\n")
        if not start:
            self.fault = self.fault or "the log is empty"
        if len(_CONTROL_CODE.findall(start)) > len(start) / 20:
            self.fault = "binary data, not a log. A packed log needs its suffix, such as .gz"

    def _cleaned(self, number: int, line: str) -> Iterator[Line]:
        for part in filter(None, line.split("\r")):
            if self._ends_mid_line:
                self.cut_line = number
            if len(part) > MAX_LINE_CHARACTERS:
                self.limits_hit.setdefault(_LONG_LINE, number)
                part = _ends_of(part, MAX_LINE_CHARACTERS // 2)
            yield from ((number, text) for text in clean(part) if text)

    def _whole_lines(self) -> Iterator[str]:
        """Regroup the text so that no line spans two blocks. An endless line keeps only its ends."""
        unfinished = ""
        for block in self._text():
            if cut := max(block.rfind("\n"), block.rfind("\r")) + 1:
                yield unfinished + block[:cut]
                unfinished = ""
            unfinished += block[cut:]
            if len(unfinished) > 2 * MAX_LINE_CHARACTERS:
                unfinished = _ends_of(unfinished, MAX_LINE_CHARACTERS)
        self._ends_mid_line = True
        yield unfinished

    def _out_of_csv(self, blocks: Iterator[str]) -> Iterator[str]:
        """Each row as text. The message is the column with the most spaces; the rest are its prefix."""
        first, spaces = next(blocks), Counter[int]()
        delimiter = max(",;\t", key=first.partition("\n")[0].count)
        lines = (
            line for block in itertools.chain([first], blocks) for line in io.StringIO(block, newline="")
        )
        try:
            for cells in csv.reader(lines, delimiter=delimiter):
                spaces.update({column: cell.count(" ") for column, cell in enumerate(cells)})
                if cells:
                    message = cells.pop(max(range(len(cells)), key=spaces.__getitem__))
                    cells.append(message)
                yield " ".join(cells) + "\n"
        except csv.Error as error:
            self.fault = f"{error}; pass it on standard input to read it as plain text"

    def _text(self) -> Iterator[str]:
        """The text in blocks, without NULs: truncating a log that is being written leaves a run of them."""
        try:
            with ExitStack() as stack:
                file = _unpacked(
                    self.path,
                    sys.stdin.buffer if self.path == "-" else stack.enter_context(open(self.path, "rb")),
                )
                head = file.read(4096).lstrip(b"\0")
                blocks = itertools.chain([head], iter(lambda: file.read1(BLOCK_SIZE), b""))
                for text in codecs.iterdecode(blocks, json.detect_encoding(head), errors="ignore"):
                    yield text.replace("\0", "")
        except ModuleNotFoundError:
            raise  # the command names what to install
        except Exception as error:  # each kind of archive has errors of its own
            self.fault = str(getattr(error, "strerror", None) or error) or "it is damaged"


def _ends_of(line: str, length: int) -> str:
    # An opener in the dropped part is kept, so that the line is still reported as too long.
    return " ".join([line[:length], *(opener for opener in _OPENERS if opener in line), line[-length:]])


def _unpacked(path: str, file: IO[bytes]) -> Any:
    """We open the file ourselves, so that fsspec, which comes with torch, cannot take its path for a URL."""
    from fsspec.compression import compr  # type: ignore[import-untyped]
    from fsspec.utils import infer_compression  # type: ignore[import-untyped]

    if (packing := infer_compression(path)) != "zip":
        return compr[packing](file, mode="r")
    archive = ZipFile(file)
    names = [name for name in archive.namelist() if not _ZIP_CLUTTER.search(name)]
    if len(names) != 1:
        raise ValueError("this zip does not hold exactly one file; unpack it, and name each log")
    return archive.open(names[0])
