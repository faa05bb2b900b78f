"""Turn a log of any size into numbered lines, skipping those that are far from any failure."""

import codecs
import csv
import io
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO, Any
from zipfile import ZipFile

BLOCK_SIZE = 1 << 18
MAX_LINE_CHARACTERS = 1 << 16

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
        blocks = self._whole_lines()
        for block in _out_of_csv(blocks) if re.search(r"(?i)\.csv(\.\w+)?$", self.path) else blocks:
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
        if len(_CONTROL_CODE.findall(start)) > len(start) / 20:
            raise UnreadableLog("binary data, not a log. A packed log needs its suffix, such as .gz")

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


def _out_of_csv(blocks: Iterator[str]) -> Iterator[str]:
    """Each row as text. The message is the column with the most spaces, and the rest become its prefix."""
    first, spaces = next(blocks), Counter[int]()
    delimiter = max(",;\t", key=first.partition("\n")[0].count)
    lines = (line for block in itertools.chain([first], blocks) for line in io.StringIO(block, newline=""))
    try:
        for cells in csv.reader(lines, delimiter=delimiter):
            spaces.update({column: cell.count(" ") for column, cell in enumerate(cells)})
            columns = sorted(range(len(cells)), key=lambda column: column == spaces.most_common(1)[0][0])
            yield " ".join(cells[column] for column in columns) + "\n"
    except csv.Error as error:
        raise UnreadableLog(f"{error}; pass it on standard input to read it as plain text") from error


def _text_of(path: str) -> Iterator[str]:
    """The text in blocks, without NULs: truncating a log that is being written leaves a run of those."""
    try:
        with ExitStack() as stack:
            file = _unpacked(path, sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb")))
            head = file.read(4096).lstrip(b"\0")
            blocks = itertools.chain([head], iter(lambda: file.read1(BLOCK_SIZE), b""))
            for text in codecs.iterdecode(blocks, json.detect_encoding(head), errors="ignore"):
                yield text.replace("\0", "")
    except ModuleNotFoundError:
        raise  # the command names what to install
    except Exception as error:  # each kind of archive has errors of its own
        raise UnreadableLog(str(getattr(error, "strerror", None) or error)) from error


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
