"""Dumps of every thread's stack, from faulthandler or py-spy."""

import re
from collections.abc import Iterable, Iterator

from .judge import Finding
from .line_patterns import FATAL
from .log_file import Line, LogFile
from .signatures import GUARD
from .tracebacks import READ_AHEAD_LINES

_THREAD = re.compile(
    r'[Tt]hread (0x\w+|\d+)(?: \[(.{1,80}?)\])? \((?:most recent call first|idle|active).*?\)(?:: "(.*)")?'
)
_FRAME = re.compile(r'File "[^"]{1,500}", line \d+ in \S+|\S{1,200} \([^\s()]{1,500}:\d+\)$')
_INSIDE = re.compile(r"convert_frame\.py|_symbolic_trace\.py.* in trace$|^trace \(.*_symbolic_trace\.py")
_BACKWARD = re.compile(r"autograd[/\\](?:graph|function)\.py|_engine_run_backward")


class Hangs:
    def __init__(self, log: LogFile) -> None:
        self.log = log
        self.findings: list[Finding] = []
        self._begin()

    def _begin(self) -> None:
        self._ends_at, self._thread, self._is_fatal = 0, "", False
        self._hazards: tuple[str, ...] = ()
        self._inside: dict[str, Line] = {}  # by thread, its innermost frame of a compile or trace
        self._timeout: list[Line] = []  # a failure of its own, unless the stacks say more

    def passing(self, source: Iterable[Line]) -> Iterator[Line]:
        for number, line in source:
            is_fatal, is_timeout = FATAL.search(line), "Timeout (" in line and line.endswith(")!")
            if is_fatal or is_timeout or 0 < self._ends_at < number:
                yield from self._end()
                self._is_fatal = bool(is_fatal) and "Aborted" not in line
            if thread := _THREAD.search(line):
                self._thread = thread[3] or thread[2] or thread[1]
            if self._take_frame(number, line) or thread or is_fatal or is_timeout:
                self._ends_at = number + READ_AHEAD_LINES
                self.log.read_to(self._ends_at)
            if is_timeout:
                self._timeout = [(number, line)]
            else:
                yield number, line
        yield from self._end()

    def _take_frame(self, number: int, line: str) -> bool:
        frame = _FRAME.search(line) if ".py" in line and ", in " not in line else None
        if not (frame and (self._thread or frame[0].startswith("File"))):
            return False
        if _BACKWARD.search(frame[0]):
            self._hazards = ("anomaly-leak",)
        if _INSIDE.search(frame[0]) and len(self._inside) < 100:
            self._inside.setdefault(self._thread, (number, frame[0]))
        return True

    def _end(self) -> Iterator[Line]:
        if self._inside and not self._is_fatal:
            thread, (line, _) = next(iter(self._inside.items()))
            hang = Finding(
                file=self.log.path,
                line=line,
                thread=thread or None,
                verdict="inconclusive",
                hazards=self._hazards,
                error="hang",
                reason=f"{len(self._inside)} of the threads stood inside a compile or a trace when these "
                "stacks were taken. That is a deadlock, unless the compile was only slow.",
                evidence=tuple(f"{number}: {text}" for number, text in self._inside.values()),
                advice="Take the stacks again a minute later. If they are the same, see what the compile "
                "waits for, such as another thread's import, and run `fxlab check`. "
                f"If the whole process is frozen: {GUARD}",
            )
            self.findings.append(hang)
        else:
            yield from self._timeout
        self._begin()
