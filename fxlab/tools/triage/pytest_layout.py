"""pytest's reports of failures, put into Python's own layout."""

import re
from collections.abc import Iterable, Iterator

from . import line_patterns as patterns
from .log_file import Line, LogFile
from .tracebacks import MAX_GAP_LINES, MAX_TANGLED_FRAMES

_SECTION = re.compile(r"(?<!\w)_+ [^_\s].{0,300} _+$")
_SECTION_END = re.compile(r"={3,} |-{3,} |Traceback \(most")
_PLACE = re.compile(r"(\S.{0,500}?):(\d{1,9}):(?: in ([\w<>.]{1,200})| \w{1,200})?$")
_DEFINITION = re.compile(r">? +(?:async )?def (\w+)")
_LINK = ("The above exception was the direct cause", "During handling of the above exception")
_SUMMARY = re.compile(r"(?:FAILED|ERROR) \S+::")


def as_python(source: Iterable[Line], log: LogFile) -> Iterator[Line]:
    """Yield the `source` lines of this `log`, with a traceback in place of each of pytest's reports."""
    report, like = None, None  # `like` is the prefix of the latest report's header
    for number, line in source:
        header = _SECTION.search(line) if line.endswith("_") else None
        text = line[patterns.prefix_length(line, like) :] if report and like else line
        if report and (header or _SECTION_END.match(text) or text.startswith(_LINK)):
            yield from report.as_traceback()
            report = _Report(number) if text.startswith(_LINK) else None
        elif report and report.take(number, text):
            log.read_to(number + MAX_GAP_LINES)
            continue
        if header:
            report, like = _Report(number), patterns.prefix_of(line[: header.start()])
            log.read_to(number + MAX_GAP_LINES)
        elif not (like and _SUMMARY.search(line)):
            yield number, text or line
    if report:
        yield from report.as_traceback()


class _Report:
    """One exception of pytest's. In its long form a frame's place follows its source and its message."""

    def __init__(self, number: int) -> None:
        self.start = [
            (number, "Traceback (most recent call last):"),
            (number, '  File "<pytest>", line 1, in <module>'),
        ]
        self.frames: list[Line] = []
        self.exception: list[Line] = []
        self.function = self.source = ""

    def take(self, number: int, text: str) -> bool:
        """Whether the line is the report's. Under a banner that only looks like pytest's, it is not."""
        if text.startswith("E  "):
            message = text[1:].strip()
            if not self.exception and message.startswith("assert "):
                message = f"AssertionError: {message}"
            if len(self.exception) < 5:
                self.exception.append((number, message))
        elif (place := _PLACE.match(text)) and len(self.frames) < MAX_TANGLED_FRAMES:
            at = self.exception[0][0] if self.exception else number
            frame = f'  File "{place[1]}", line {place[2]}, in {place[3] or self.function or "<unknown>"}'
            self.frames += [(at, frame), (at, f"    {self.source or '...'}")]
            self.function = self.source = ""
        elif definition := _DEFINITION.match(text):
            self.function = self.function or definition[1]
        elif text.startswith(">"):
            self.source = text[1:].strip()
        elif self.frames and self.frames[-1][1] == "    ..." and text.startswith("    "):
            self.frames[-1] = self.frames[-1][0], text
        else:
            return bool(self.function or self.frames) or " = " in text
        return True

    def as_traceback(self) -> list[Line]:
        return self.start + self.frames + self.exception if self.frames else self.exception
