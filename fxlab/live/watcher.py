"""Record who compiled or traced what, and say who held the shared state when a thread fails."""

from __future__ import annotations

import atexit
import contextlib
import os
import shlex
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from ..errors import FxlabError
from ..outcomes import summary
from ..results import Results
from ..timeline import Timeline
from . import record_path, wording

MAX_EVENTS = 5000
MAX_FAILURES = 100
RECENT_SECONDS = 0.5  # a holder may finish between the victim's error and our hearing of it
SAVE_EVERY_SECONDS = 1.0


@dataclass
class Span:
    thread: str
    what: str
    within: str
    stack: traceback.StackSummary
    ended: float | None = None


class Watcher:
    def __init__(self, path: Path, command: list[str], guarded: bool) -> None:
        self.path, self.pid = record_path.own_file(path), os.getpid()
        self.command = shlex.join(["fxlab", "exec", "--watch", *["--no-guard"] * (not guarded), *command])
        self.remedy = "guard" if guarded else "none"
        self.timeline = Timeline(limit=MAX_EVENTS)
        self.exit_status: object = None
        self.environment: dict[str, Any] = {}
        self.failures: list[dict[str, Any]] = []
        self.over_limit: list[str] = []
        self._spans: dict[int, list[Span]] = {}  # by thread: those now open, outermost first
        self._last_ended: dict[str, Span] = {}  # by kind
        self._explained = threading.local()
        self._saving, self._saved_at = threading.RLock(), 0.0
        self._write(finished=False)
        atexit.register(self._finish)

    @contextlib.contextmanager
    def span(self, kind: str, subject: str) -> Iterator[None]:
        frames = (pair for pair in traceback.walk_stack(sys._getframe()) if not _is_ours(pair[0]))
        stack = traceback.StackSummary.extract(frames, lookup_lines=False)
        mine = self._spans.setdefault(threading.get_ident(), [])
        within = f", during {mine[0].what}" if mine else ""
        span = Span(threading.current_thread().name, f"{kind} {subject}", within, stack)
        mine.append(span)
        self.timeline.note(span.what, "begin", **({"flag": True} if kind == "trace" else {}))
        self.save(now=len(mine) == 1 and kind == "compile")
        try:
            yield
        finally:
            self.timeline.note(span.what, "end")
            span.ended = self.timeline.now()
            self._last_ended[kind] = span
            mine.pop()
            self.save(now=not mine and kind == "compile")

    def saw_flag(self, raising: bool) -> None:
        """A compiled function has found the FX flag set. Heard here, even a caught error counts."""
        if any(span.what.startswith("trace") for span in self._spans.get(threading.get_ident(), [])):
            return  # by its own trace: a mistake, but no race
        self._explained.pending = raising
        what = "raised the FX error" if raising else "ran a compiled function in eager mode"
        if raising or not any(not failure["raised"] for failure in self.failures):
            self._blame(what, self._holder("trace"), certain=True, raised=raising)

    def failed(self, error: BaseException) -> None:
        explained = vars(self._explained).pop("pending", False) and "symbolically trace" in str(error)
        if not explained:
            self._blame(f"failed with {summary(error)}", self._holder(""), certain=False, raised=True)
        for failure in self.failures:
            if failure["thread"] == threading.current_thread().name and "traceback" not in failure:
                failure["traceback"] = "".join(traceback.format_exception(error))
        self.save()

    def hit_recompile_limit(self, function: str, limit: str) -> None:
        if function not in self.over_limit:
            self.over_limit.append(function)
            self.timeline.note(f"{function} hit {limit}", "error")
            _say(wording.over_limit(threading.current_thread().name, function, limit))
            self.save()

    def _holder(self, kind: str) -> Span | None:
        """Another thread's innermost span of this kind: open now, or only just ended."""
        me = threading.current_thread().name
        spans = [span for spans in list(self._spans.values()) for span in spans[::-1]]
        spans += sorted(self._last_ended.values(), key=lambda span: -(span.ended or 0))
        earliest = self.timeline.now() - RECENT_SECONDS
        fitting = (s for s in spans if s.thread != me and s.what.startswith(kind))
        return next((span for span in fitting if span.ended is None or span.ended > earliest), None)

    def _blame(self, what: str, holder: Span | None, certain: bool, raised: bool) -> None:
        self.timeline.note(what, "error")
        if len(self.failures) >= MAX_FAILURES:
            return
        failure = {
            "thread": threading.current_thread().name,
            "what": what,
            "raised": raised,
            "culprit": holder.thread if holder else None,
            "culprit_was_in": holder.what + holder.within if holder else None,
            "culprit_stack": "".join(holder.stack.format()[::-1]) if holder else None,
            "certain": certain and holder is not None,
        }
        self.failures.append(failure)
        _say(wording.failure(failure, holder.stack[::-1] if holder else [], list(self.timeline.events)))
        if len(self.failures) == MAX_FAILURES:
            _say(f"{MAX_FAILURES} failures so far; later ones go on the timeline only")
        self.save()

    def save(self, now: bool = True) -> None:
        if now or self.timeline.now() > self._saved_at + SAVE_EVERY_SECONDS:
            with contextlib.suppress(FxlabError):  # a full disk must not fail the run; _finish reports it
                self._write(finished=False)

    def _finish(self) -> None:
        try:
            if self._write(finished=True):
                _say(f"the record is in {self.path}")
        except FxlabError as error:
            _say(str(error))

    def _write(self, finished: bool) -> bool:
        if os.getpid() != self.pid:
            return False  # a forked child, such as a data loader's
        with self._saving:
            outcome, detail = self._outcome(finished)
            failures = [dict(failure) for failure in self.failures]
            result = {
                "remedy": self.remedy,
                "torch": self.environment.get("torch"),
                "outcome": outcome,
                "detail": detail,
                "seconds": self.timeline.now(),
                "tracebacks": {f["thread"]: f.pop("traceback") for f in failures if "traceback" in f},
                "failures": failures,
                "over_recompile_limit": list(self.over_limit),
                "timeline": list(self.timeline.events),
            }
            header = {"kind": "watch", "command": self.command}
            Results([result], environment=self.environment, header=header).save(self.path)
            self._saved_at = self.timeline.now()
        return True

    def _outcome(self, finished: bool) -> tuple[str, str]:
        if crashes := [failure for failure in self.failures if failure["raised"]]:
            return "crash", wording.headline(crashes[0])
        if not finished:
            return "killed", "the record ends here: the script was killed, or is still running"
        if self.exit_status:
            return "crash", f"the script exited with {self.exit_status!r}"
        if self.failures or self.over_limit:
            return "uncompiled", "some calls silently ran in eager mode"
        return "ok", "no thread was seen to fail"


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("fxlab.", "contextlib"))


def _say(text: str) -> None:
    """One write, so that other threads cannot tear it. The mark keeps triage from reading it as a failure."""
    sys.stderr.write("".join(f"fxlab watch: {line}\n" for line in text.splitlines()))
