"""Put lines together into tracebacks, and tracebacks that were printed at the same time into a tangle.

Within a tangle, a line goes to the newest open traceback with its prefix. That is right for nested
tracebacks and only a guess for shuffled ones, so the judge looks at the whole tangle before it trusts that a
frame is absent.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from . import line_patterns as patterns
from .line_patterns import Frame, Prefix, Quote
from .log_file import LogFile
from .signatures import ANY_MESSAGE, VALUE_CHANGED, Signature, signature_of, wrapped_in

MAX_TANGLED_TRACEBACKS = 500
MAX_TANGLED_FRAMES = 20_000
MAX_GAP_LINES = 1000
MAX_QUOTED_CHARACTERS = 400
READ_AHEAD_LINES = 40
_MESSAGE_LINES = 5
_OVERFLOW = (
    f"over {MAX_TANGLED_TRACEBACKS} tracebacks or {MAX_TANGLED_FRAMES} frames overlap, "
    "so some were read as cut off"
)


@dataclass(eq=False)
class Traceback:
    prefix: Prefix
    line: int
    has_header: bool = False
    thread: str | None = None
    frames: list[Frame] = field(default_factory=list)
    exception: Quote | None = None
    # A line that is the exception only if the traceback turns out to end there.
    candidate: Quote | None = None
    cause: "Traceback | None" = None
    lost_cause: bool = False
    # Frames are folded away, or belong to a chained traceback that has not come.
    has_gap: bool = False
    awaits_effect: bool = False
    # The measures of `Prefix.writer` by which all of its lines had one writer.
    steady: Sequence[int] = (0, 1)
    # Those that were open when its header came.
    interrupts: Sequence["Traceback"] = ()

    @cached_property
    def signature(self) -> Signature | None:
        """Which known failure it is. Ask only once it has ended."""
        if any(frame.is_in("/torch/_guards.py", "create") for frame in self.frames):
            return VALUE_CHANGED
        return signature_of(self.exception.text) if self.exception else None


def _closest(candidates: list[Traceback], prefix: Prefix) -> Traceback:
    """The last candidate from the same writer, or else the last."""
    for measure in (0, 1):
        for candidate in reversed(candidates):
            if candidate.prefix.writer[measure] == prefix.writer[measure]:
                return candidate
    return candidates[-1]


def _quote(number: int, text: str) -> Quote:
    if len(text) > MAX_QUOTED_CHARACTERS:
        text = f"{text[: MAX_QUOTED_CHARACTERS - 100]} ... {text[-95:]}"
    return Quote(number, text)


class Assembler:
    """Takes lines through `feed`, and leaves finished tangles in `ready`."""

    def __init__(self, log: LogFile) -> None:
        self.log = log
        self.ready: list[list[Traceback]] = []
        self._tangle: list[Traceback] = []
        self._open: list[Traceback] = []
        self._closed: list[Traceback] = []
        self._dumps: list[Traceback] = []
        self._names: list[Traceback] = []  # so far, only their threads' names have come
        self._names_owed = 0
        self._last_name = ""
        self._frames = 0
        self._last_frame: Frame | None = None
        self._last_part = 0
        self._may_start_midway = True
        self._link_without_cause = False

    def feed(self, number: int, line: str) -> None:
        if self._last_part and number - self._last_part > MAX_GAP_LINES:
            self.finish()
        if len(self._tangle) >= MAX_TANGLED_TRACEBACKS or self._frames >= MAX_TANGLED_FRAMES:
            if self._open:
                self.log.limits_hit.setdefault(_OVERFLOW, number)
                self._may_start_midway = True
            self._end_tangle()
        if self._take_parts(number, line) or self._take_text(number, line):
            self._last_part = number
            self.log.read_to(number + READ_AHEAD_LINES)

    def finish(self) -> None:
        self._end_tangle()
        self.ready += [[dump] for dump in self._dumps]
        self._dumps, self._names, self._names_owed, self._last_part = [], [], 0, 0

    def _end_tangle(self) -> None:
        self._accept_candidates()
        by_writer: dict[tuple[str, ...], list[Traceback]] = {}
        measure = next((m for m in (0, 1) if all(m in each.steady for each in self._tangle)), None)
        for each in self._tangle:
            by_writer.setdefault(() if measure is None else each.prefix.writer[measure], []).append(each)
        self.ready += by_writer.values()
        self._tangle, self._open, self._closed, self._frames = [], [], [], 0

    def _accept_candidates(self) -> None:
        for each in self._open.copy():
            if each.candidate:
                self._close(each, each.candidate)

    def _take_parts(self, number: int, line: str) -> bool:
        parts = list(patterns.PART.finditer(line))
        if not parts:
            return False
        before = line[: parts[0].start()]
        start = self._text_start(line)
        is_known = self._take_known_messages(number, before)
        if self._open and not is_known and patterns.WITH_MESSAGE.match(before, start):
            # An error's message may quote a frame, or go on with a whole traceback.
            self._take_text(number, line)
            if parts[0].lastgroup != "header":
                return True
            before = line[:start]
        if parts[0].lastgroup == "frame":
            before = before.removesuffix("  ")
        elif parts[0].lastgroup == "header" and not line.startswith(":", parts[0].end()):
            before = before.rstrip().rpartition(" ")[0]  # IPython names the exception first.
        prefix = patterns.prefix_of(before)
        if self._names_owed and not before.endswith(" "):  # A prefix would end in a space.
            self._take_names(prefix, patterns.stray_thread_names(before, self._last_name))
        for part in parts:
            quote = _quote(number, part[0])
            match part.lastgroup:
                case "header":
                    self._begin(prefix, number)
                case "thread":
                    self._names_owed += 1
                    to_next_part = patterns.PART.split(line[part.end() :], maxsplit=1)[0]
                    glued = to_next_part.partition("  ")[0].rstrip(":^~ ")[:200]
                    self._take_names(prefix, patterns.split_thread_names(glued, self._names_owed))
                case "frame" | "notebook_frame" | "cell":
                    path = part["path"] or part["notebook_path"] or "<cell>"
                    function = part["function"] or part["qualified"] or part["cell_function"] or "<module>"
                    # Only faulthandler writes no comma before the function.
                    take = self._take_dump_frame if part["comma"] == "" else self._take_frame
                    take(prefix, _frame(path, function, quote))
                case "link":
                    self._accept_candidates()
                    if self._closed:
                        _closest(self._closed, prefix).awaits_effect = True
                    self._link_without_cause = not self._closed
                case "gap" if self._open:
                    _closest(self._open, prefix).has_gap = True
                case "fatal" if len(self._dumps) < MAX_TANGLED_TRACEBACKS:
                    self._dumps.append(Traceback(prefix, number, exception=quote))
                case "fatal" | "timeout" | "limit":
                    self.ready.append([Traceback(prefix, number, has_header=True, exception=quote)])
                case "current" if self._dumps:
                    _closest(self._dumps, prefix).thread = part["address"] or "the current thread"
        return True

    def _take_names(self, prefix: Prefix, names: list[str]) -> None:
        for name in names[: self._names_owed]:
            self._names = [Traceback(prefix, 0, thread=name), *self._names[:MAX_TANGLED_TRACEBACKS]]
            self._names_owed -= 1
            self._last_name = name

    def _begin(self, prefix: Prefix, number: int) -> None:
        self._accept_candidates()
        causes = [each for each in self._closed if each.awaits_effect]
        # Frames with no header are quoted in a message, unless the log starts within their traceback.
        if not causes and not any(each.has_header or self._may_start_midway for each in self._open):
            self._end_tangle()
            self._may_start_midway = False
        begun = Traceback(
            prefix, number, has_header=True, lost_cause=self._link_without_cause, interrupts=tuple(self._open)
        )
        cause = _closest(causes, prefix) if causes else None
        if cause and (cause.prefix.writer[1] == prefix.writer[1] or 1 not in cause.steady):
            begun.cause, begun.thread, cause.awaits_effect = cause, cause.thread, False
        elif self._names:
            named = _closest(self._names, prefix)
            self._names.remove(named)
            begun.thread = named.thread
        self._link_without_cause = False
        self._tangle.append(begun)
        self._open.append(begun)

    def _owner(self, prefix: Prefix, number: int) -> Traceback:
        if not self._open:
            self._open.append(Traceback(prefix, number))
            self._tangle.append(self._open[0])
        owner = _closest(self._open, prefix)
        owner.steady = [m for m in owner.steady if owner.prefix.writer[m] == prefix.writer[m]]
        owner.prefix = prefix
        return owner

    def _take_frame(self, prefix: Prefix, frame: Frame) -> None:
        owner = self._owner(prefix, frame.quote.line)
        if not owner.has_header and owner.frames and owner.frames[0].quote.text == frame.quote.text:
            self._open.remove(owner)  # A filtered log shows the same frame once for each failure.
            owner = self._owner(prefix, frame.quote.line)
        owner.frames.append(frame)
        owner.candidate = None
        self._frames += 1
        self._last_frame = frame

    def _take_dump_frame(self, prefix: Prefix, frame: Frame) -> None:
        # faulthandler prints the newest frame first, and only that one tells where the process died.
        if dumps := [dump for dump in self._dumps if dump.thread]:
            dump = _closest(dumps, prefix)
            dump.frames, dump.has_header = [frame], True
            self._dumps.remove(dump)
            self.ready.append([dump])

    def _close(self, owner: Traceback, exception: Quote) -> None:
        owner.exception = exception
        self._open.remove(owner)
        self._closed.append(owner)

    def _text_start(self, line: str) -> int:
        """Where the line's prefix ends, if it has one like the latest traceback's."""
        recent = self._open or self._closed
        return patterns.prefix_length(line, recent[-1].prefix) if recent else 0

    def _take_text(self, number: int, line: str) -> bool:
        """A line with no fixed wording: an exception, source, a torn-off thread name, or other output."""
        start = self._text_start(line)
        prefix, text = patterns.prefix_of(line[:start]), line[start:]
        if self._names_owed:
            self._take_names(prefix, patterns.stray_thread_names(text, self._last_name))
        if self._take_known_messages(number, line, start):
            return True
        if wrapped_in(line) and not ANY_MESSAGE.search(line):
            last = self._closed[-1].exception if self._closed and not self._open else None
            if not (last and number - last.line < READ_AHEAD_LINES // 2 and wrapped_in(last.text)):
                self._close(self._owner(prefix, number), _quote(number, text if wrapped_in(text) else line))
            return True
        if patterns.EXCEPTION.match(text) and not text.endswith("Traceback:"):
            # One more exception than headers shows that the tangle holds a traceback whose start is lost.
            follows_closely = self._tangle and number - self._last_part <= _MESSAGE_LINES
            if follows_closely or any(each.has_header for each in self._open):
                self._close(self._owner(prefix, number), _quote(number, text))
                return True
        elif self._open:
            return self._take_inside(_closest(self._open, prefix), number, line, start)
        return False

    def _take_inside(self, owner: Traceback, number: int, line: str, start: int) -> bool:
        text = line[start:]
        if " in " in line and (old := patterns.OLD_NOTEBOOK_FRAME.search(line)):
            frame = _frame(old[1], old[2].replace("<cell", "<module>"), _quote(number, old[0][:-1]))
            self._take_frame(patterns.prefix_of(line[: old.start()]), frame)
            return True
        owner.has_gap |= bool(patterns.FOLDED_FRAMES.fullmatch(text))
        # Another thread's header may stand between a frame and its source.
        last = owner.frames[-1] if owner.frames else self._last_frame
        if not last:
            return False
        if text.startswith((" ", "-")):
            if not text.lstrip()[:1].isdigit():  # IPython numbers the lines around the one that ran.
                last.source = (last.source + text.strip(" ^~"))[:MAX_QUOTED_CHARACTERS]
        elif (name := patterns.ANY_NAME.match(text)) and f"raise {name[0].rpartition('.')[2]}" in last.source:
            owner.candidate = _quote(number, text)
        elif not owner.candidate and (found := patterns.EXCEPTION_ANYWHERE.search(line, 0, 1000)):
            owner.candidate = _quote(number, line[found.start() :])
        return False

    def _awaiting_message(self, number: int, typed: bool) -> Traceback | None:
        """A traceback that ended on a type torn from its message, or on "backend='inductor' raised:"."""
        for each in reversed(self._closed):
            assert each.exception
            line, text = each.exception
            wraps = not self._open and number - line <= _MESSAGE_LINES and text.endswith(":")
            if wraps or (not typed and patterns.TORN_TYPE.match(text) and not ANY_MESSAGE.search(text)):
                return each
        return None

    def _take_known_messages(self, number: int, line: str, start: int = 0) -> bool:
        """Known messages count wherever they stand, since Python writes a type and its message separately."""
        taken = False
        for message in ANY_MESSAGE.finditer(line):
            before = line[max(0, message.start() - 1000) : message.start()]
            if before.endswith(('"', "'")) and (self._open or "raise " in before):
                continue  # It is quoted in source code.
            named = patterns.EXCEPTION.match(line, start) or patterns.EXCEPTION_ANYWHERE.search(before)
            begin = message.start()
            if named and not taken and message.end() - named.start() <= MAX_QUOTED_CHARACTERS - 100:
                begin = named.start()
            prefix = patterns.prefix_of(line[: start or begin])
            quote = Quote(number, line[begin : begin + MAX_QUOTED_CHARACTERS])
            typed = ": " in message[0] or bool(re.search(r"(?:Error|Unsupported): ", before[-40:]))
            if earlier := self._awaiting_message(number, typed):
                earlier.exception = quote
            else:
                self._close(self._owner(prefix, number), quote)
            taken = True
            if len(self._tangle) > MAX_TANGLED_TRACEBACKS:
                break
        return taken


def _frame(path: str, function: str, quote: Quote) -> Frame:
    return Frame("/" + re.sub(r"\\+", "/", path), function.rpartition(".")[2], quote)
