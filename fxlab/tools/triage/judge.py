"""Give each traceback of a tangle its verdict."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, get_args

from . import signatures as known
from .line_patterns import FATAL, TORN_TYPE, Frame, Quote
from .log_file import LogFile
from .signatures import Ruling, Signature, Verdict
from .tracebacks import MAX_QUOTED_CHARACTERS, Traceback

_CAUSES = {each: re.compile(each.cause) for each in known.SIGNATURES if each.cause}
_ORDER = get_args(Verdict)  # the most telling first
_TORCH = re.compile(r"/torch/(?:_\w+|fx|nn|utils)/")


@dataclass(frozen=True, slots=True)
class Finding:
    """One failure. `line` is where its exception stands, and `evidence` quotes numbered lines."""

    file: str
    line: int
    thread: str | None
    verdict: Verdict
    hazards: tuple[str, ...]
    error: str
    reason: str
    evidence: tuple[str, ...]
    advice: str


class Told(NamedTuple):
    """A finding, with its frames as one text, by which to recognise it if the log tells it again."""

    finding: Finding
    frames: str = ""


_UNKNOWN = Ruling(
    "unknown",
    "This is none of the known thread bugs. A `compile_wrapper` frame, if any, is only the ordinary call.",
    "Debug the error as it stands. If it only happens with threads, "
    "run `fxlab exec --watch --no-guard train.py`.",
)
_ONLY_THE_WRAPPER = (
    "There is a `compile_wrapper` frame but no exception. Every error from a compiled function passes "
    "through that frame (in torch 2.11.0, line 1024 is the ordinary call, after the FX check at line 989 has "
    "passed), so it is no evidence of a race."
)


def _is_trace(frame: Frame) -> bool:
    return frame.is_in("/fx/_symbolic_trace.py", "trace")


def _is_pool_worker(frame: Frame) -> bool:
    return frame.is_in("/concurrent/futures/thread.py") or frame.is_in("/multiprocessing/pool.py", "worker")


def _may_raise(frame: Frame) -> bool:
    return any(each.file and frame.is_in(each.file, *each.functions) for each in known.SIGNATURES)


class _Chain(list[Traceback]):
    """An error, and then those that it caused, which `effects` gives by cause."""

    def __init__(self, first: Traceback, effects: dict[Traceback | None, Traceback]) -> None:
        self.append(first)
        while self[-1] in effects:
            self.append(effects[self[-1]])
        self.is_whole = all(each.has_header and not each.has_gap and not each.awaits_effect for each in self)
        # A cause starts where it was caught, so its effects hold the callers.
        self.stack: list[Frame] = []
        self.thread = first.thread
        for each in reversed(self):
            for frame in each.frames:
                if _is_pool_worker(frame):  # those above are of the thread that asked for the result
                    self.stack, self.thread = [], "pool worker"
                self.stack.append(frame)
        is_on_main = self.stack and self.stack[0].function in ("<module>", "_run_module_as_main")
        if is_on_main and self[-1].has_header and not self.thread:
            self.thread = "MainThread"
        self.has_trace = any(map(_is_trace, self.stack))

    def count_of(self, *signatures: Signature) -> int:
        """How many of its errors are one of these."""
        return sum(each.signature in signatures for each in self)


class _Tangle:
    """What can be known about tracebacks that were printed together, whichever of them owns each line."""

    def __init__(self, tracebacks: list[Traceback]) -> None:
        effects, members = {each.cause: each for each in tracebacks}, set(tracebacks)
        self.chains = [_Chain(each, effects) for each in tracebacks if each.cause not in members]
        self.frames = sorted((f for each in tracebacks for f in each.frames), key=lambda f: f.quote.line)
        # No one thread prints a thread's first frame below another, or a file's frame without its source.
        self.shuffled = any(
            below.function == "_bootstrap_inner" or not (above.source or "<" in above.path)
            for each in tracebacks
            for above, below in pairwise(each.frames)
        )
        # A known message with no frames is only being logged again; other headless ends lost their start.
        self.lost_a_start = any(each.has_header for each in tracebacks) and any(
            each is tracebacks[0] or (each.exception and (each.frames or not each.signature))
            for each in tracebacks
            if not each.has_header
        )
        self.mixed = self.lost_a_start or any(
            other.has_header and other in members for each in tracebacks for other in each.interrupts
        )
        self.unclaimed = [f for f in self.frames if _may_raise(f)]

    def was_tracing(self, chain: _Chain) -> bool | None:
        """Whether the thread that printed `chain` was itself tracing, or None if the log cannot tell."""
        if self.mixed:
            return None if self.lost_a_start else self._was_tracing_by_count(chain)
        if chain.has_trace:
            return True
        # A traceback starts where it was caught. If that is in torch or a model, a tracer may be above.
        lacks_callers = any(f.function == "forward" or _TORCH.search(f.path) for f in chain.stack[:1])
        return False if chain.is_whole and not lacks_callers else None

    def _was_tracing_by_count(self, chain: _Chain) -> bool | None:
        """In mixed output a `trace` frame may be any thread's. But two frames cannot serve three failures.

        So hand the frames out to the failures that depend on one, to the likeliest owner first.
        """
        failures = [each for each in self.chains if each[0].has_header]
        claimants = [each for each in failures if each.count_of(*known.NEED_A_TRACER, known.LOST_PATCHER)]
        claimants.sort(key=lambda each: (each[0].signature is not known.LOST_PATCHER, not each.has_trace))
        traces = sum(map(_is_trace, self.frames))
        if chain not in claimants[:traces]:
            return False if all(each.is_whole for each in [chain, *failures]) else None
        no_other_owner = len(claimants) == len(failures) or traces >= len(failures)
        return True if no_other_owner or (chain.has_trace and not self.shuffled) else None

    def take_raising_frame(self, each: Traceback, signature: Signature) -> Frame | None:
        candidates = each.frames[-1:]
        if self.mixed and each.exception:
            candidates = [
                f
                for f in (self.unclaimed if signature.file else self.frames)
                if f.quote.line <= each.exception.line
            ]
            if signature.source and not any(signature.source in f.source for f in self.frames):
                return None
        frame = next((f for f in reversed(candidates) if f.is_in(signature.file, *signature.functions)), None)
        if frame in self.unclaimed:
            self.unclaimed.remove(frame)
        return frame


class Judge:
    """Judges one log's tangles, in order."""

    def __init__(self, log: LogFile) -> None:
        self.log = log
        self._broken_at = 0  # the line at which overlapping traces broke torch
        self._causes: deque[tuple[Signature, Quote]] = deque(maxlen=100)

    def note_stated_cause(self, number: int, line: str) -> None:
        """Remember a `line` that gives the real cause of a later error."""
        for signature, pattern in _CAUSES.items():
            if cause := pattern.search(line[-2000:]):
                self._causes.append((signature, Quote(number, cause[0][:MAX_QUOTED_CHARACTERS])))

    def _stated_cause(self, each: Traceback) -> Quote | None:
        """A cause is printed before its error, but after dynamo's warning about the recompile limit."""
        if not (error := each.exception):
            return None
        causes = [quote for of, quote in self._causes if of is each.signature]
        if error.text.startswith("hit config."):
            return next((quote for quote in causes if quote.line >= error.line), None)
        return next((quote for quote in reversed(causes) if quote.line <= error.line), None)

    def findings(self, tracebacks: list[Traceback]) -> Iterator[Told]:
        tangle = _Tangle(tracebacks)
        for chain in tangle.chains:
            frames = "" if tangle.mixed else "".join(f.path + f.function for f in chain.stack)
            rulings = [(each, ruling) for each in chain if (ruling := self._rule(tangle, chain, each))]
            # A chain is one failure, told by its best link; but mixed logs may chain two threads' failures.
            rulings.sort(key=lambda pair: (_ORDER.index(pair[1].verdict), not pair[1].hazards, -pair[0].line))
            for rank, (each, ruling) in enumerate(rulings):
                finding = self._finding(chain, each, ruling)
                if rank == 0 or (tangle.mixed and finding.verdict == "thread-bug"):
                    yield Told(finding, frames)

    def _finding(self, chain: _Chain, each: Traceback, ruling: Ruling) -> Finding:
        quotes = [frame.quote for frame in ruling.frames or each.frames[-1:]]
        quotes += [each.exception] if each.exception else []
        line = quotes[-1].line if quotes else each.line
        if each.signature and (cause := self._stated_cause(each)):
            quotes.append(cause)
            ruling = _given_cause(ruling, each.signature, cause)
        return Finding(
            file=self.log.path,
            line=line,
            thread=chain.thread,
            verdict=ruling.verdict,
            hazards=ruling.hazards,
            error=each.exception.text if each.exception else "",
            reason=ruling.reason,
            evidence=tuple(f"{number}: {text}" for number, text in sorted(quotes)),
            advice=ruling.advice,
        )

    def _rule(self, tangle: _Tangle, chain: _Chain, each: Traceback) -> Ruling | None:
        if not each.exception:
            is_quoted_in_a_message = not each.has_header and tangle.chains[0][0].has_header
            return None if is_quoted_in_a_message else _rule_without_exception(each)
        if not (signature := each.signature):
            return self._rule_unlisted(tangle, each, each.exception)
        if signature is known.VALUE_CHANGED:
            return signature
        if signature is known.RECOMPILE_LIMIT:
            if self.log.release == 11:
                return known.LIMIT_WITH_SHARED_CONFIG
            if any(f.is_in("/utils/checkpoint.py", "backward", "recompute_fn") for f in chain.stack):
                return known.LIMIT_IN_RECOMPUTE
            return signature
        if signature is known.BROKEN_CAPTURE and chain.count_of(signature) > 1:
            reason = "This thread made a CUDA call that its own graph capture forbids."
            return Ruling("not-a-race", reason, "Move that call out of the capture.")
        if frame := tangle.take_raising_frame(each, signature):
            return self._rule_known(tangle, chain, signature, frame)
        frames_seen = not tangle.lost_a_start if tangle.mixed else each.frames
        if signature.common and frames_seen:
            return self._rule_unlisted(tangle, each, each.exception)
        reason = "The message is a known one, but the frame that raised it is not in the log."
        return _cannot_tell(reason, hazards=signature.hazards)

    def _rule_unlisted(self, tangle: _Tangle, each: Traceback, error: Quote) -> Ruling | None:
        """The error is none of the known ones, unless the log has lost the part that would tell."""
        if not each.signature and (wrapped := known.wrapped_in(error.text)):
            reason = "This is part of a known message, wrapped or cut off, so the frames may be too."
            return Ruling(
                "inconclusive", reason, f"Take the log in Python's own layout. {known.WATCH}", wrapped.hazards
            )
        last_frames = tangle.unclaimed if tangle.mixed else each.frames[-1:]
        could_be_known = any(map(_may_raise, last_frames)) if each.frames else each.has_header
        if (error.line == self.log.cut_line and could_be_known) or any(
            frame.quote.line == self.log.cut_line > error.line for frame in each.frames
        ):
            return _cannot_tell("The log ends in the middle of the line that would tell.")
        if tangle.mixed and not each.signature and TORN_TYPE.match(error.text):
            return _cannot_tell("Another thread's output may have torn the message off.")
        if each.lost_cause:
            return _cannot_tell("The exception that caused this one is not in the log.")
        if not each.has_header and FATAL.match(error.text):
            return _cannot_tell("The process died, and the log has no stack for that thread.")
        for frame in () if tangle.mixed else last_frames:
            if hazards := known.sharing(frame):
                reason = (
                    "The message is not a known one, but it was raised in code whose state threads share."
                )
                return Ruling("inconclusive", reason, f"See whether it goes away. {known.GUARD}", hazards)
        return _UNKNOWN if each.has_header or each.frames else None

    def _rule_known(self, tangle: _Tangle, chain: _Chain, signature: Signature, frame: Frame) -> Ruling:
        """Some known failures are races only if this thread did not bring them on itself."""
        advice = signature.advice
        if signature.fixed_in > self.log.release:
            advice += f" Torch 2.{signature.fixed_in} and later fix this one."
        listed = replace(signature, advice=advice, frames=[frame])
        stack = tangle.frames if tangle.mixed else chain.stack
        if signature is known.LOST_PATCHER:
            self._broken_at = self._broken_at or frame.quote.line
        if signature is known.PATCH_REENTERED:
            return _rule_patch(listed, stack, whole=not tangle.lost_a_start and chain.is_whole)
        if signature not in known.NEED_A_TRACER:
            return listed
        tracing = tangle.was_tracing(chain)
        if tracing is None:
            return _in_doubt(listed, "This thread may have been tracing: its callers are cut off or mixed.")
        if tracing:
            is_alone = chain.thread == "MainThread" and not self._broken_at
            return _rule_own_trace(signature, [*[f for f in stack if _is_trace(f)][-1:], frame], is_alone)
        if self._broken_at:
            reason = (
                f"In the same process, an after-effect of the overlapping traces at line {self._broken_at}."
            )
            hazards = (*known.LOST_PATCHER.hazards, *listed.hazards)
            return replace(listed, reason=reason, advice=known.LOST_PATCHER.advice, hazards=hazards)
        wrappers = [f for f in stack if f.function == "module_call_wrapper"]
        return replace(listed, frames=[*wrappers[:1], frame])


def _rule_without_exception(each: Traceback) -> Ruling | None:
    if wrappers := [frame for frame in each.frames if frame.function == "compile_wrapper"]:
        return _cannot_tell(_ONLY_THE_WRAPPER, frames=wrappers[-1:])
    if each.has_header or any(map(_may_raise, each.frames[-1:])):
        return _cannot_tell("The traceback is cut off before its exception.")
    return None


def _cannot_tell(reason: str, **more: Any) -> Ruling:
    return Ruling("inconclusive", reason, known.WHOLE_LOG, **more)


def _given_cause(ruling: Ruling, signature: Signature, cause: Quote) -> Ruling:
    said = f"Line {cause.line} says: {cause.text.removeprefix('- ').rstrip('.')}."
    if signature is not known.NO_FRAMES:
        return replace(ruling, advice=f"{said} {signature.given_cause} {ruling.advice}")
    reason = f"Dynamo had already skipped a function, and raises this on each later call. {said}"
    advice = f"{said} {known.SKIPPED_FRAMES.advice}"
    if "disabled" in said:
        return Ruling("not-a-race", reason, advice)
    return Ruling("inconclusive", reason, advice, ruling.hazards)  # it may have skipped another function


def _in_doubt(listed: Ruling, reason: str) -> Ruling:
    return replace(listed, verdict="inconclusive", reason=reason, advice=f"{known.WHOLE_LOG} {known.WATCH}")


def _rule_own_trace(signature: Signature, frames: list[Frame], alone: bool) -> Ruling:
    if signature is not known.FOREIGN_MODULE:
        reason = "This thread is itself tracing, and called a compiled function or began an export."
        return Ruling("not-a-race", reason, known.TRACE_THE_ORIGINAL, frames=frames)
    reason = "This thread is itself tracing, and called a module that the traced module does not own."
    advice = "Register that module as a submodule, by attribute or in an `nn.ModuleList`."
    if alone:
        return Ruling("not-a-race", reason, advice, frames=frames)
    reason += " Two overlapping traces look the same."
    return Ruling("inconclusive", reason, f"{advice} {known.WATCH}", ("trace-vs-trace",), frames)


def _rule_patch(listed: Ruling, stack: list[Frame], whole: bool) -> Ruling:
    decorators = [i for i, frame in enumerate(stack[:-1]) if frame.is_in("/contextlib.py", "inner")]
    if not whole or not decorators:
        return _in_doubt(listed, "One `config.patch` object was entered twice, by this thread or by another.")
    running = {stack[i + 1].function for i in decorators[:-1]}
    if running.intersection(re.findall(r"(\w+)\(", stack[decorators[-1] - 1].source)):
        reason = "A function decorated with `config.patch` called itself."
        return Ruling("not-a-race", reason, "Use `with config.patch(...)` in its body.", frames=listed.frames)
    return listed
