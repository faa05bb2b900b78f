"""Turn a file of any size and common encoding into numbered lines, skipping those far from any failure."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain

BLOCK_BYTES = 1 << 18
MAX_LINE_BYTES = 1 << 16

# Every failure starts with one of these. One `find` for each is several times faster than one regex for all.
_OPENERS = (
    b"File ",
    b"Error",
    b"Traceback",
    b"xception",
    b"Python ",
    b"(idle)",
    b"___ ",
    b"= FAILURES",
    b"Detected that",
    b"Timeout (",
    b"hit config.",
    b"__recompiles]",
)
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ARCHIVES = {b"PK\3\4": "zip", b"BZh9": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_CONTROL_BYTE = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_RELEASE = re.compile(rb"(?i)torch(?:[ _.]*version[_'\"]*)?[ =:'\"-]{1,4}v?2\.(\d\d)\b")
_LINE_END = re.compile(rb"[\r\n]")


class UnreadableLog(Exception):
    """The message names the cause."""


class LogStream:
    def __init__(self, path: str) -> None:
        self.path = path
        self.first_long_line: int | None = None
        self.ends_mid_line = False
        self.release: int | None = None  # 11 for torch 2.11, if the start of the log names one release

    def lines(self, wanted_until: Callable[[], int]) -> Iterator[tuple[int, str]]:
        """Yield each line that may open a failure, and each up to the line number that the caller wants.

        A carriage return ends a line too, but lines are numbered as `grep -n` numbers them.
        """
        number = 1
        for block in _whole_lines(_as_utf8(_blocks(self.path))):
            if number == 1 and len(named := set(_RELEASE.findall(block))) == 1:
                self.release = int(named.pop())
            position = 0
            # `rfind` keys on an opener's first letter, which is rare, so it rules one out faster than `find`.
            next_opener = {opener: -1 for opener in _OPENERS if block.rfind(opener) >= 0}
            while position < len(block):
                if number > wanted_until():
                    start = _next_opening_line(block, position, next_opener)
                    skipped = block[position:start]
                    number += len(skipped) - len(skipped.replace(b"\n", b""))  # Faster than `count`.
                    position = start
                    if start == len(block):
                        break
                line_end = _LINE_END.search(block, position)
                end = line_end.start() if line_end else len(block)
                line = block[position:end]
                if len(line) > MAX_LINE_BYTES:
                    self.first_long_line = self.first_long_line or number
                    line = line[: MAX_LINE_BYTES // 2] + b" " + line[-MAX_LINE_BYTES // 2 :]
                self.ends_mid_line = line_end is None
                if line:
                    yield number, line.decode(errors="ignore")
                number += block.startswith(b"\n", end)
                position = end + 1


def _next_opening_line(block: bytes, position: int, next_opener: dict[bytes, int]) -> int:
    for opener, known in next_opener.items():
        if known < position:  # Remembering the others keeps a block's cost linear.
            found = block.find(opener, position)
            next_opener[opener] = found if found >= 0 else len(block)
    hit = min(next_opener.values(), default=len(block))
    if hit == len(block):
        return hit
    return max(position, block.rfind(b"\n", position, hit) + 1, block.rfind(b"\r", position, hit) + 1)


def _blocks(path: str) -> Iterator[bytes]:
    pending = bytearray()
    try:
        with ExitStack() as stack:
            source = _standard_input() if path == "-" else stack.enter_context(open(path, "rb"))
            if source.peek(2).startswith(b"\x1f\x8b"):
                source = stack.enter_context(gzip.GzipFile(fileobj=source))
            # `read` would drop what it had unpacked when a gzip file turns out to be cut short.
            while piece := source.read1(BLOCK_BYTES):
                pending += piece
                if len(pending) >= BLOCK_BYTES:
                    yield bytes(pending)
                    pending.clear()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        if pending:
            yield bytes(pending)
        raise UnreadableLog(f"the gzip data is damaged or cut short ({error})") from error
    except (OSError, ValueError) as error:
        raise UnreadableLog(str(getattr(error, "strerror", None) or error).lower()) from error
    yield bytes(pending)


def _standard_input() -> io.BufferedReader | gzip.GzipFile:
    binary = getattr(sys.stdin, "buffer", None)
    if binary is None:
        raise UnreadableLog("there is no standard input here; pass a file name")
    return binary if hasattr(binary, "peek") else io.BufferedReader(io.BytesIO(binary.read()))


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    # Truncating a log that is still being written leaves a run of NULs before the text.
    first = head = next(blocks)
    while head and head.count(0) == len(head):
        head = next(blocks, b"")
    if not head:
        raise UnreadableLog("a binary file (only NUL bytes), not a log" if first else "the log is empty")
    for magic, kind in _ARCHIVES.items():
        if head.startswith(magic):
            raise UnreadableLog(f"a binary file ({kind}); unpack it first, since only gzip is read directly")
    blocks = chain([head], blocks)
    if encoding := _wide_encoding(head):
        decoder = codecs.getincrementaldecoder(encoding)(errors="ignore")
        return (decoder.decode(block).encode() for block in blocks)
    sample = head.strip(b"\0")[:8192]
    odd_bytes = len(_CONTROL_BYTE.findall(sample)) + sample.count(0)
    if odd_bytes > len(sample) / 20 and b"most recent call" not in head:
        raise UnreadableLog("a binary file, not a log")
    return blocks


def _wide_encoding(head: bytes) -> str | None:
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    even, odd = head[:4096:2], head[1:4096:2]
    for encoding, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > len(high) / 2 and low.count(0) + len(_CONTROL_BYTE.findall(low)) < len(low) / 20:
            return encoding
    return None


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Regroup blocks so that no line spans two. An endless line keeps only its ends."""
    unfinished = b""
    try:
        for block in blocks:
            cut = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
            if cut:
                yield unfinished + block[:cut]
                unfinished = b""
            unfinished += block[cut:]
            if len(unfinished) > 2 * BLOCK_BYTES:
                unfinished = _without_middle(unfinished)
    except UnreadableLog:
        yield unfinished
        raise
    yield unfinished


def _without_middle(line: bytes) -> bytes:
    # An opener in the dropped part is kept, so that the line is still reported as too long.
    openers = b" ".join(opener for opener in _OPENERS if opener in line)
    return line[:MAX_LINE_BYTES] + openers + line[-MAX_LINE_BYTES:]
