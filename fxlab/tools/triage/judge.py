"""Give each traceback of a tangle its verdict."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from . import signatures as known
from .line_patterns import FATAL, TORN_TYPE
from .signatures import Signature, Verdict, signature_of
from .tracebacks import MAX_QUOTED_CHARACTERS, Frame, Quote, Traceback

_CAUSES = {each: re.compile(each.cause) for each in known.SIGNATURES if each.cause}
Chain = list[Traceback]  # an error, and then those that it caused

_ORDER = ("thread-bug", "not-a-race", "inconclusive", "unknown")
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


@dataclass(frozen=True)
class _Ruling:
    verdict: Verdict
    reason: str
    advice: str
    hazards: tuple[str, ...] = ()
    frames: tuple[Frame, ...] = ()
    cause: tuple[Quote, ...] = ()


_UNKNOWN = _Ruling(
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


def _has_trace(chain: Chain) -> bool:
    return any(map(_is_trace, _stack(chain)))


def _is_pool_worker(frame: Frame) -> bool:
    return frame.is_in("/concurrent/futures/thread.py") or frame.is_in("/multiprocessing/pool.py", "worker")


def _may_raise(frame: Frame) -> bool:
    return any(each.file and frame.is_in(each.file, *each.functions) for each in known.SIGNATURES)


def _is_whole(chain: Chain) -> bool:
    return all(each.has_header and not each.has_gap and not each.awaits_effect for each in chain)


def _lacks_callers(chain: Chain) -> bool:
    """A traceback starts where it was caught. If that is in torch or a model, a tracer may be above."""
    outermost = _stack(chain)[:1]
    return not _is_whole(chain) or any(f.function == "forward" or _TORCH.search(f.path) for f in outermost)


def _stack(chain: Chain) -> list[Frame]:
    """The failing thread's frames. A cause starts where it was caught, so its effects hold the callers."""
    frames = [frame for link in reversed(chain) for frame in link.frames]
    # The frames above a pool's worker are those of the thread that asked for the result.
    return frames[max((i for i, frame in enumerate(frames) if _is_pool_worker(frame)), default=0) :]


def _thread(chain: Chain) -> str | None:
    first = next(iter(_stack(chain)), None)
    if first and _is_pool_worker(first):
        return "pool worker"
    on_main = first and chain[-1].has_header and first.function in ("<module>", "_run_module_as_main")
    return chain[0].thread or ("MainThread" if on_main else None)


def _signature(each: Traceback) -> Signature | None:
    if any(frame.is_in("/torch/_guards.py", "create") for frame in each.frames):
        return known.VALUE_CHANGED
    return signature_of(each.exception.text) if each.exception else None


class _Tangle:
    """What can be known about tracebacks that were printed together, whichever of them owns each line."""

    def __init__(self, tracebacks: list[Traceback]) -> None:
        effects = {each.cause: each for each in tracebacks if each.cause}
        members = set(tracebacks)
        self.chains = [[each] for each in tracebacks if each.cause not in members]
        for chain in self.chains:
            while chain[-1] in effects:
                chain.append(effects[chain[-1]])
        self.signatures = {each: _signature(each) for each in tracebacks}
        self.frames = sorted((f for each in tracebacks for f in each.frames), key=lambda f: f.quote.line)
        self.shuffled = any(each.shuffled for each in tracebacks)
        # A known message with no frames is only being logged again; other headless ends lost their start.
        self.lost_a_start = any(each.has_header for each in tracebacks) and any(
            each is tracebacks[0] or (each.exception and (each.frames or not self.signatures[each]))
            for each in tracebacks
            if not each.has_header
        )
        self.mixed = self.lost_a_start or any(
            other.has_header and other in members for each in tracebacks for other in each.interrupts
        )
        self.unclaimed = [f for f in self.frames if _may_raise(f)]

    def was_tracing(self, chain: Chain) -> bool | None:
        """Whether the thread that printed `chain` was itself tracing, or None if the log cannot tell."""
        if self.mixed:
            return None if self.lost_a_start else self._was_tracing_by_count(chain)
        if _has_trace(chain):
            return True
        return None if _lacks_callers(chain) else False

    def _was_tracing_by_count(self, chain: Chain) -> bool | None:
        """In mixed output a `trace` frame may be any thread's. But two frames cannot serve three failures.

        So hand the frames out to the failures that depend on one, to the likeliest owner first.
        """
        failures = [each for each in self.chains if each[0].has_header]
        claimants = [each for each in failures if self._depends_on_a_trace(each)]
        claimants.sort(key=lambda c: (self.signatures[c[0]] is not known.LOST_PATCHER, not _has_trace(c)))
        traces = sum(map(_is_trace, self.frames))
        if chain not in claimants[:traces]:
            return False if all(map(_is_whole, [chain, *failures])) else None
        no_other_owner = len(claimants) == len(failures) or traces >= len(failures)
        return True if no_other_owner or (_has_trace(chain) and not self.shuffled) else None

    def _depends_on_a_trace(self, chain: Chain) -> bool:
        return any(self.signatures[each] in (*known.NEED_A_TRACER, known.LOST_PATCHER) for each in chain)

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

    def __init__(self, file: str) -> None:
        self.file = file
        self.cut_line = 0  # The log's last line, if it has no line end.
        self.release: int | None = None
        self._broken_at: int | None = None
        self._causes: deque[tuple[Signature, Quote]] = deque(maxlen=100)

    def note_stated_cause(self, number: int, line: str) -> None:
        """Remember a `line` that gives the real cause of a later error."""
        for signature, pattern in _CAUSES.items():
            if cause := pattern.search(line[-2000:]):
                self._causes.append((signature, Quote(number, cause[0][:MAX_QUOTED_CHARACTERS])))

    def _with_stated_cause(self, ruling: _Ruling, signature: Signature | None, error: Quote) -> _Ruling:
        """A cause is printed before its error, but after dynamo's warning about the recompile limit."""
        causes = [quote for of, quote in self._causes if of is signature]
        if error.text.startswith("hit config."):
            cause = next((quote for quote in causes if quote.line >= error.line), None)
        else:
            cause = next((quote for quote in reversed(causes) if quote.line <= error.line), None)
        if not (signature and cause):
            return ruling
        said = f"Line {cause.line} says: {cause.text.removeprefix('- ').rstrip('.')}."
        ruling = replace(ruling, cause=(cause,), advice=f"{said} {signature.given_cause} {ruling.advice}")
        if signature is not known.NO_FRAMES:
            return ruling
        reason = f"Dynamo had already skipped a function, and raises this on each later call. {said}"
        ruling = replace(ruling, reason=reason, advice=f"{said} {known.SKIPPED_FRAMES.advice}")
        if "disabled" in said:
            return replace(ruling, verdict="not-a-race", hazards=())
        return replace(ruling, verdict="inconclusive")  # it may have been another function that was skipped

    def findings(self, tracebacks: list[Traceback]) -> Iterator[Told]:
        tangle = _Tangle(tracebacks)
        for chain in tangle.chains:
            rulings = [(each, ruling) for each in chain if (ruling := self._rule(tangle, chain, each))]
            # A chain is one failure, told by its best link; but mixed logs may chain two threads' failures.
            rulings.sort(key=lambda pair: (_ORDER.index(pair[1].verdict), not pair[1].hazards, -pair[0].line))
            for rank, (each, ruling) in enumerate(rulings):
                if each.exception:
                    ruling = self._with_stated_cause(ruling, tangle.signatures[each], each.exception)
                if rank == 0 or (tangle.mixed and ruling.verdict == "thread-bug"):
                    frames = "" if tangle.mixed else "".join(f.path + f.function for f in _stack(chain))
                    yield Told(self._finding(chain, each, ruling), frames)

    def _finding(self, chain: Chain, each: Traceback, ruling: _Ruling) -> Finding:
        quotes = [frame.quote for frame in ruling.frames or each.frames[-1:]]
        quotes += [each.exception] if each.exception else []
        return Finding(
            file=self.file,
            line=quotes[-1].line if quotes else each.line,
            thread=_thread(chain),
            verdict=ruling.verdict,
            hazards=ruling.hazards,
            error=each.exception.text if each.exception else "",
            reason=ruling.reason,
            evidence=tuple(f"{line}: {text}" for line, text in sorted([*ruling.cause, *quotes])),
            advice=ruling.advice,
        )

    def _rule(self, tangle: _Tangle, chain: Chain, each: Traceback) -> _Ruling | None:
        if not each.exception:
            is_quoted_in_a_message = not each.has_header and tangle.chains[0][0].has_header
            return None if is_quoted_in_a_message else _rule_without_exception(each)
        if (signature := tangle.signatures[each]) is None:
            return self._rule_unlisted(tangle, each, each.exception)
        if signature is known.VALUE_CHANGED:
            return _as_listed(signature)
        if signature is known.RECOMPILE_LIMIT:
            if self.release == 11:
                signature = known.LIMIT_WITH_SHARED_CONFIG
            elif any(f.is_in("/utils/checkpoint.py", "backward", "recompute_fn") for f in _stack(chain)):
                signature = known.LIMIT_IN_RECOMPUTE
            return _as_listed(signature)
        if signature is known.BROKEN_CAPTURE and sum(tangle.signatures[t] is signature for t in chain) > 1:
            reason = "This thread made a CUDA call that its own graph capture forbids."
            return _Ruling("not-a-race", reason, "Move that call out of the capture.")
        if frame := tangle.take_raising_frame(each, signature):
            return self._rule_known(tangle, chain, signature, _as_listed(signature, frame))
        frames_seen = not tangle.lost_a_start if tangle.mixed else each.frames
        if signature.common and frames_seen:
            return self._rule_unlisted(tangle, each, each.exception)
        reason = "The message is a known one, but the frame that raised it is not in the log."
        return _cannot_tell(reason, hazards=signature.hazards)

    def _rule_unlisted(self, tangle: _Tangle, each: Traceback, error: Quote) -> _Ruling | None:
        """The error is none of the known ones, unless the log has lost the part that would tell."""
        is_listed = tangle.signatures[each] is not None
        if not is_listed and (wrapped := known.wrapped_in(error.text)):
            reason = "This is part of a known message, wrapped or cut off, so the frames may be too."
            return _Ruling(
                "inconclusive", reason, f"Take the log in Python's own layout. {known.WATCH}", wrapped.hazards
            )
        last_frames = tangle.unclaimed if tangle.mixed else each.frames[-1:]
        could_be_known = any(map(_may_raise, last_frames)) if each.frames else each.has_header
        if (error.line == self.cut_line and could_be_known) or any(
            frame.quote.line == self.cut_line > error.line for frame in each.frames
        ):
            return _cannot_tell("The log ends in the middle of the line that would tell.")
        if tangle.mixed and not is_listed and TORN_TYPE.match(error.text):
            return _cannot_tell("Another thread's output may have torn the message off.")
        if each.lost_cause:
            return _cannot_tell("The exception that caused this one is not in the log.")
        if not each.has_header and FATAL.match(error.text):
            return _cannot_tell("The process died, and the log has no stack for that thread.")
        for frame in () if tangle.mixed else last_frames:
            if hazards := known.sharing(frame.path, frame.function):
                reason = (
                    "The message is not a known one, but it was raised in code whose state threads share."
                )
                return _Ruling("inconclusive", reason, f"See whether it goes away. {known.GUARD}", hazards)
        return _UNKNOWN if each.has_header or each.frames else None

    def _rule_known(self, tangle: _Tangle, chain: Chain, signature: Signature, listed: _Ruling) -> _Ruling:
        """Some known failures are races only if this thread did not bring them on itself."""
        if signature.fixed_in > (self.release or 0):
            listed = replace(
                listed, advice=f"{listed.advice} Torch 2.{signature.fixed_in} and later fix this one."
            )
        stack = tangle.frames if tangle.mixed else _stack(chain)
        if signature is known.LOST_PATCHER:
            self._broken_at = self._broken_at or listed.frames[0].quote.line
        if signature is known.PATCH_REENTERED:
            return _rule_patch(listed, stack, whole=not tangle.lost_a_start and _is_whole(chain))
        if signature not in known.NEED_A_TRACER:
            return listed
        tracing = tangle.was_tracing(chain)
        if tracing is None:
            return _in_doubt(listed, "This thread may have been tracing: its callers are cut off or mixed.")
        if tracing:
            listed = replace(listed, frames=(*[f for f in stack if _is_trace(f)][-1:], *listed.frames))
            if signature is not known.FOREIGN_MODULE:
                reason = "This thread is itself tracing, and called a compiled function or began an export."
                return _Ruling("not-a-race", reason, known.TRACE_THE_ORIGINAL, (), listed.frames)
            return _rule_unregistered_module(listed, _thread(chain) == "MainThread" and not self._broken_at)
        if self._broken_at:
            reason = (
                f"In the same process, an after-effect of the overlapping traces at line {self._broken_at}."
            )
            hazards = (*known.LOST_PATCHER.hazards, *listed.hazards)
            return replace(listed, reason=reason, advice=known.LOST_PATCHER.advice, hazards=hazards)
        wrappers = [f for f in stack if f.function == "module_call_wrapper"]
        return replace(listed, frames=(*wrappers[:1], *listed.frames))


def _rule_without_exception(each: Traceback) -> _Ruling | None:
    if wrappers := tuple(frame for frame in each.frames if frame.function == "compile_wrapper"):
        return _cannot_tell(_ONLY_THE_WRAPPER, frames=wrappers[-1:])
    if each.has_header or any(map(_may_raise, each.frames[-1:])):
        return _cannot_tell("The traceback is cut off before its exception.")
    return None


def _cannot_tell(reason: str, **more: Any) -> _Ruling:
    return _Ruling("inconclusive", reason, known.WHOLE_LOG, **more)


def _as_listed(signature: Signature, *frames: Frame) -> _Ruling:
    return _Ruling(signature.verdict, signature.reason, signature.advice, signature.hazards, frames)


def _in_doubt(listed: _Ruling, reason: str) -> _Ruling:
    return replace(listed, verdict="inconclusive", reason=reason, advice=f"{known.WHOLE_LOG} {known.WATCH}")


def _rule_unregistered_module(listed: _Ruling, alone: bool) -> _Ruling:
    reason = "This thread is itself tracing, and called a module that the traced module does not own."
    advice = "Register that module as a submodule, by attribute or in an `nn.ModuleList`."
    if alone:
        return _Ruling("not-a-race", reason, advice, (), listed.frames)
    reason += " Two overlapping traces look the same."
    return _Ruling("inconclusive", reason, f"{advice} {known.WATCH}", ("trace-vs-trace",), listed.frames)


def _rule_patch(listed: _Ruling, stack: list[Frame], whole: bool) -> _Ruling:
    decorators = [i for i, frame in enumerate(stack[:-1]) if frame.is_in("/contextlib.py", "inner")]
    if not whole or not decorators:
        return _in_doubt(listed, "One `config.patch` object was entered twice, by this thread or by another.")
    running = {stack[i + 1].function for i in decorators[:-1]}
    if running.intersection(re.findall(r"(\w+)\(", stack[decorators[-1] - 1].source)):
        reason = "A function decorated with `config.patch` called itself."
        return _Ruling("not-a-race", reason, "Use `with config.patch(...)` in its body.", (), listed.frames)
    return listed
