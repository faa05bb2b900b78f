"""Read logs from end to end, within fixed limits."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ...errors import FxlabError
from .hangs import Hangs
from .judge import Finding, Judge, Told
from .log_file import LogFile
from .pytest_layout import as_python
from .result import Triage
from .signatures import BROKEN_CAPTURE, CAPTURE_MET_A_THREAD, signature_of
from .tracebacks import READ_AHEAD_LINES, Assembler

# For each verdict, so that a flood of one error cannot hide a race that comes after it.
MAX_FINDINGS_PER_VERDICT = 2500
NEARBY_LINES, NEARBY_FINDINGS = 300, 20
_WRAPS_ANOTHER = re.compile(r": Caught [\w.]+ in (?:replica|DataLoader|pin memory)|\(\d+ sub-exceptions?\)$")


class BadArgument(FxlabError, TypeError):
    """Also a TypeError, which is what some callers catch."""


def triage(*logs: str | os.PathLike[str]) -> Triage:
    """Say whether each failure in the files `logs` is one of torch's thread bugs. "-" is standard input.

    Example: [finding.verdict for finding in fxlab.triage("train.log")]
    """
    if not logs or not all(isinstance(log, str | os.PathLike) for log in logs):
        raise BadArgument('triage() takes the path of each log as an argument, or "-" for standard input')
    result = Triage([os.fsdecode(log) for log in logs])
    for file in result.files:
        log, kept = LogFile(file), []
        counts: Counter[str] = Counter()
        for finding in _each_once(_findings(log)):
            counts[finding.verdict] += 1
            if counts[finding.verdict] <= MAX_FINDINGS_PER_VERDICT:
                kept.append(finding)
        result += sorted(_with_captures_settled(kept), key=lambda finding: finding.line)
        if log.fault:
            result.unread.append(file)
            result.problems.append(f"{file}: {log.fault}")
        for limit, line in log.limits_hit.items():
            result.problems.append(f"{file}: limit hit: {limit} (first at line {line})")
        result.problems += [
            f"{file}: limit hit: kept the first {MAX_FINDINGS_PER_VERDICT} of {count} {verdict} findings"
            for verdict, count in counts.items()
            if count > MAX_FINDINGS_PER_VERDICT
        ]
    return result


def _with_captures_settled(findings: list[Finding]) -> list[Finding]:
    """One traceback cannot tell who broke a CUDA graph capture. Two threads that fail by it can."""
    broken = [each for each in findings if each.reason == BROKEN_CAPTURE.reason]
    ended = {each.thread for each in broken if "previous error" in each.error}
    refused = {each.thread for each in broken if "previous error" not in each.error}
    if not (ended and refused - ended):
        return findings
    return [
        replace(each, verdict="thread-bug", reason=CAPTURE_MET_A_THREAD) if each in broken else each
        for each in findings
    ]


def _each_once(tellings: Iterator[Told]) -> Iterator[Finding]:
    """Where a log tells one failure twice, keep the fuller telling."""
    recent: list[Told] = []
    for told in tellings:
        if recent and _only_repeats(told.finding, recent[-1].finding):
            continue
        if earlier := next((each for each in reversed(recent) if _announces(each, told)), None):
            recent.remove(earlier)
        recent.append(told)
        if len(recent) > NEARBY_FINDINGS:
            yield recent.pop(0).finding
    yield from (told.finding for told in recent)


def _announces(first: Told, second: Told) -> bool:
    earlier, later = first.finding, second.finding
    if earlier.error.startswith("hit config."):  # dynamo warns of the recompile limit before it raises
        return not later.error.startswith("hit config.") and later.hazards == earlier.hazards
    if later.line - earlier.line >= NEARBY_LINES:
        return False
    # An error that is logged and then raised again has gained callers, and may have another type.
    has_grown = second.frames.endswith(first.frames) and len(second.frames) > len(first.frames) > 0
    is_raised_again = has_grown and earlier.error.rpartition(": ")[2].strip("'") in later.error
    return is_raised_again or bool(_WRAPS_ANOTHER.search(earlier.error)) or _only_repeats(earlier, later)


def _only_repeats(logged: Finding, raised: Finding) -> bool:
    """A logger's line, with no frames, that has the message of the traceback beside it."""
    is_bare = logged.verdict == "inconclusive" and len(logged.evidence) == 1 < len(raised.evidence)
    is_same = signature_of(logged.error) is signature_of(raised.error) is not None
    is_warning = logged.error.startswith("hit config.")
    return is_bare and is_same and not is_warning and abs(logged.line - raised.line) < NEARBY_LINES


def _findings(log: LogFile) -> Iterator[Told]:
    assembler, judge, hangs = Assembler(log), Judge(log), Hangs(log)

    def finished(up_to: float) -> Iterator[Told]:
        while assembler.ready and assembler.ready[0][0].line < up_to:
            yield from judge.findings(assembler.ready.pop(0))
        while hangs.findings:
            yield Told(hangs.findings.pop(0))

    for number, line in hangs.passing(as_python(log.lines(), log)):
        judge.note_stated_cause(number, line)
        assembler.feed(number, line)
        yield from finished(number - READ_AHEAD_LINES)  # a cause may still follow the later ones
    assembler.finish()
    yield from finished(math.inf)
