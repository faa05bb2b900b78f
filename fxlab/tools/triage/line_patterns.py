"""Clean one line, and find the parts of a traceback in it. Whatever stands before a part is its prefix."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

_NOISE = re.compile(
    r"(?:\x1b|\\u001b|\\x1b|#033)\[[0-?]*[ -/]*[@-~]"  # colours and cursor moves, also as loggers escape them
    r"|\x1b\][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)"  # titles and links
    r"| ?\[repeated \d{1,9}x across cluster\](?: \(Ray deduplicates.{0,400})?"
    r"|#015|[\x00-\x08\x0b-\x1f\x7f\ufeff\u200b]"
)
_PROGRESS_BAR = re.compile(r" {0,2}\d{1,3}%\|[^|]{0,300}\|[^\]]{0,300}\]")
_WATCHERS_OWN = "fxlab watch: "  # it quotes errors and a culprit's frames, and neither is a new failure
_JSON_ESCAPE = re.compile(r'\\([n"\\]|u003[ce])')
_UNESCAPED = {"n": "\n", "u003c": "<", "u003e": ">"}

FATAL = re.compile("(?:Fatal Python error|Windows fatal exception): ")
# Repeats are bounded throughout, so that no line costs more than a constant times its length.
_NAME = r"[\w.<>]{1,200}"
PART = re.compile(
    r"(?=[TEFCDSWh\[])(?:"
    r"(?P<header>Traceback \(most recent call last\))"
    r"|(?P<thread>Exception in thread ?)"
    rf'|(?P<frame>File \\?"(?P<path>[^"]{{1,500}}?)\\?"'
    rf", line \d{{1,9}}(?P<comma>,?) in (?P<function>{_NAME}))"
    rf"|(?P<notebook_frame>File (?P<notebook_path>[^\"]{{1,500}}?):\d{{1,9}}, in (?P<qualified>{_NAME}))"
    r"|(?P<cell>Cell In ?\[[\d ]{0,9}\], line \d{1,9}(?:, in (?P<cell_function>\w{1,200}))?)"
    r"|(?P<link>The above exception was the direct cause|During handling of the above exception)"
    r"|(?P<gap>\[\.\.\. skipping hidden)"
    rf"|(?P<fatal>{FATAL.pattern}.{{0,200}})"
    r"|(?P<timeout>Timeout \(\d{1,9}:[\d:.]{1,20}\)!)"
    r"|(?P<current>Current thread (?P<address>0x[0-9a-f]{1,16})|Stack \(most recent call first\))"
    r"|(?P<limit>hit config\.\w{0,20}(?:recompile|cache_size)_limit \(\d{1,9}\))"
    r")"
)
# IPython before 8, and so Colab, which also folds frames away.
OLD_NOTEBOOK_FRAME = re.compile(
    rf"(?<!\S)(\S{{1,500}}\.py|<ipython-input-[\w-]{{1,40}}>) in ({_NAME})[^(]{{0,20}}\("
)
FOLDED_FRAMES = re.compile(r"\W{0,80}\d{1,4} frames\W{0,80}")

_SUFFIX = r"(?:Error|Exception(?:Group)?|Interrupt|Exit|Iteration)"
EXCEPTION = re.compile(
    rf"(?:\w{{0,80}}{_SUFFIX}|(?:[\w<>]{{1,80}}\.){{1,9}}_?[A-Z][a-z]\w{{0,80}})(?=: |:?$)"
)
EXCEPTION_ANYWHERE = re.compile(rf"(?<![\w.\"'])(?<![a-z] )[\w.]{{1,120}}{_SUFFIX}(?=: |$)")
WITH_MESSAGE = re.compile(rf"{EXCEPTION.pattern}: \S")
# Python writes a type and its message separately, so another thread's indented text can come between them.
TORN_TYPE = re.compile(r"[\w.]+(?::?$|:  |: [\^~:])")
ANY_NAME = re.compile(r"[\w.]{1,200}(?=: |$)")

_CLOCK = re.compile(r"\d++(?:[-:.,/T]\d++)++\w?|\d{8,}\w?|\d++m?s\b")
_WORD = re.compile(r"\w+")
_STEM = re.compile(r"\D+(?=\d)")  # of a numbered name
_MAX_PREFIX = 400


class Quote(NamedTuple):
    line: int
    text: str


@dataclass(eq=False, slots=True)
class Frame:
    path: str
    function: str
    quote: Quote
    source: str = ""

    def is_in(self, file: str, *functions: str) -> bool:
        """Whether its path ends with `file`, and it runs one of the `functions`, if any are given."""
        return self.path.endswith(file) and (not functions or self.function in functions)


class Prefix(NamedTuple):
    # Who wrote the line, by two measures: all words but clocks; and the same without counters.
    writer: tuple[tuple[str, ...], tuple[str, ...]]
    # Matches the same prefix on another line: as many words, and then as many other characters.
    shape: re.Pattern[str]


def clean(raw: str) -> list[str]:
    """The text of a line; several lines if it holds a traceback escaped in a JSON string, or by syslog."""
    raw = raw.replace("#011", "\t").replace("#012", "\n").replace('""', '"')  # a CSV doubles its quotes
    if not raw.isprintable() or "[" in raw or "#015" in raw:
        raw = _NOISE.sub("", raw).replace("\xa0", " ").replace("\t", "    ")
    if "%|" in raw:
        raw = _PROGRESS_BAR.sub("", raw)
    if "\\n" in raw and ('\\n"' in raw or 'File \\"' in raw or "Traceback (most" in raw):
        raw = _JSON_ESCAPE.sub(lambda escape: _UNESCAPED.get(escape[1], escape[1]), raw)
    return [line.partition(_WATCHERS_OWN)[0].rstrip() for line in raw.split("\n")]


@lru_cache(maxsize=256)
def _prefix(text: str) -> Prefix:
    words = tuple(_WORD.findall(_CLOCK.sub(" ", text)))
    *between_words, tail = _WORD.split(text)
    shape = re.compile(rf"(?:\W*+\w++){{{len(between_words)}}}\W{{0,{len(tail)}}}")
    return Prefix((words, tuple(word for word in words if not word.isdigit())), shape)


def prefix_of(text: str) -> Prefix:
    return _prefix(text[:_MAX_PREFIX])


def prefix_length(line: str, like: Prefix) -> int:
    """Where the text starts, if the line has a prefix of the same shape; otherwise 0."""
    match = like.shape.match(line)
    return match.end() if match else 0


def split_thread_names(glued: str, most: int) -> list[str]:
    """Part names that threads wrote onto one line, such as `trainer-0trainer-2`."""
    stem = _STEM.match(glued)
    names = [stem[0] + rest for rest in glued.split(stem[0])[1:]] if stem else []
    return names if 1 < len(names) <= most else [glued] if glued else []


def stray_thread_names(line: str, like: str) -> list[str]:
    """Names torn off their "Exception in thread": numbered like a known one, or else alone before a colon."""
    stem = _STEM.match(like)
    found = stem and re.findall(re.escape(stem[0]) + r"\d{1,9}(?: \(\S{1,80}?\))?", line)
    return found or re.findall(r"(?<![\w-])[\w-]{1,80}\d(?: \(\S{1,80}?\))?(?=:$)", line)
