"""A watched process's record: what it has seen, where that goes, and what its outcome is."""

from __future__ import annotations

import contextlib
import glob
import os
import shlex
import signal
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from ...errors import FxlabError
from ...guard.services.scopes import in_forked_child
from ...results import Result, Results, load
from ...results.outcomes import cut
from ...results.timeline import Timeline
from . import messages
from .endings import Endings
from .installed_guard import installed_guard
from .plan import Plan, unreached

MAX_EVENTS = 5000
SAVE_EVERY_SECONDS = 1.0
STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM)
UNFINISHED = object()  # in place of an exit status
COUNTS = ("spans", "overlaps", "dead_threads", "threads", "compile_calls", "generator_writes", "checkpoints")
WORST_FIRST = ("crash", "wrong", "killed", "uncompiled", "invalid", "ok")

environment: dict[str, Any] = {}  # known once torch has been imported
unattached: list[str] = []  # the functions that a listener could not get into
counts: Counter[str] = Counter()  # by the names in COUNTS
in_forked_child(counts.clear)


def of_children(first: Path, run: str) -> dict[str, Results]:
    """By file name, the records that this run's other processes have written."""
    found = {}
    for path in sorted(first.parent.glob(f"{glob.escape(first.stem)}.pid*{glob.escape(first.suffix)}")):
        with contextlib.suppress(FxlabError, OSError):
            if (stored := load(path)).header.get("run") == run and stored:
                found[path.name] = stored
                if stored[0].outcome == "killed" and _sigterm_marker(path).stat().st_size:
                    stored[0].update(_outcome(stored[0], -signal.SIGTERM))
    return found


def _sigterm_marker(record: Path) -> Path:
    return record.with_name(f".{record.name}.sigterm")


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, 0)
        return True
    return False


class Record(Endings):
    def __init__(self, plan: Plan, command: list[str], is_child: bool) -> None:
        self.plan, self.first = plan, Path(plan.record or "")
        launcher = "fxlab exec --watch" if plan.guarded else "fxlab exec --watch --no-guard"
        self.header = {"kind": "watch", "command": f"{launcher} {shlex.join(command)}", "run": plan.run}
        super().__init__(is_child)
        if is_child:
            self.save()
        else:
            self._write(finished=False)
        in_forked_child(lambda: self.begin(is_child=True))

    def begin(self, is_child: bool) -> None:
        super().begin(is_child)
        self.path = self.first.with_stem(f"{self.first.stem}.pid{os.getpid()}") if is_child else self.first
        self.timeline = Timeline(limit=MAX_EVENTS)
        self.failures: list[messages.Failure] = []
        self.tracebacks: dict[str, str] = {}  # by thread
        self.over_limit: list[str] = []
        self._next_save, self._saving = 0.0, threading.RLock()  # 0 until there is a file

    def save(self, now: bool = True) -> None:
        """Write the record: `now`, or else only if that has not been done for a while."""
        if now or self.timeline.now() >= self._next_save:
            # A full disk must not fail the run. finish() says so.
            with contextlib.suppress(FxlabError, OSError):
                if self.is_child:
                    self.mark_sigterm_in(_sigterm_marker(self.path))
                self._write(finished=False)

    def finish(self) -> None:
        try:
            if self._next_save:  # a forked child that did nothing of note, such as a data loader's, has none
                self._write(finished=True)
                _sigterm_marker(self.path).unlink(missing_ok=True)
                messages.say(f"the record is in {self.path}")
        except FxlabError as error:
            messages.say(str(error))

    def _write(self, finished: bool) -> None:
        with self._saving:
            guard = installed_guard()
            result = Result(
                remedy="guard" if guard else "none",
                installed_guard=guard,
                seconds=self.timeline.now(),
                **{name: counts[name] for name in COUNTS},
                tracebacks=self.tracebacks,
                failures=list(self.failures),
                over_recompile_limit=self.over_limit,
                unreached=list(unreached),
                unattached=unattached,
                timeline=list(self.timeline.events),
                pid=os.getpid(),
                torch=environment.get("torch"),
            )
            children = {} if self.is_child else self._hear_of_children(result, finished)
            result.update(dead_children=list(self.dead_children.values()), children=list(children))
            result.update(_outcome(result, self.status if finished else UNFINISHED))
            if children:
                self._answer_for(children, result)
            Results([result], environment=environment, header=self.header).save(self.path)
            self._next_save = self.timeline.now() + SAVE_EVERY_SECONDS

    def _hear_of_children(self, result: Result, finished: bool) -> dict[str, Results]:
        """Note the Pythons that were too old to watch. At the end, also return the other ones' records."""
        if (too_old := Path(f"{self.first}.{self.plan.run}")).exists():  # see boot/sitecustomize.py
            result["unreached"] += too_old.read_text().splitlines()
        if not finished:
            return {}
        too_old.unlink(missing_ok=True)
        children = of_children(self.first, self.plan.run)
        for name, stored in children.items():
            path = self.first.with_name(name)
            # A child that a signal ended could not finish its own record, nor remove its marker.
            if _sigterm_marker(path).exists() and not _is_alive(stored[0].pid):
                if stored[0].outcome == "killed":
                    self.dead_children.setdefault(stored[0].pid, "a child process died on a signal")
                stored.save(path)
                _sigterm_marker(path).unlink()
        return children

    def _answer_for(self, children: dict[str, Results], result: Result) -> None:
        """Give the first process's `result` the job's worst outcome, and the guard only if all had it."""
        if not result.torch:  # a process that only supervises needs no torch
            result["remedy"] = "guard" if self.plan.guarded else "none"
        for name, (child,) in children.items():
            is_worse = WORST_FIRST.index(child.outcome) < WORST_FIRST.index(result.outcome)
            if is_worse or result.detail == messages.NO_TORCH:
                result.update(outcome=child.outcome, detail=f"in {name}: {child.detail}")
            if child.remedy != "guard":
                result["remedy"] = "none"


def _outcome(seen: Result, status: object) -> dict[str, str]:
    """The worst that is true of a process that has `seen` this, and has ended with this `status`."""
    crashes = [messages.headline(each) for each in seen.failures if each["raised"]]
    silent = [messages.headline(each) for each in seen.failures if each["kind"] != "eager"]
    is_stopped = status in STOPPED
    candidates = [
        (crashes, "crash", "{[0]}"),
        (silent, "wrong", "{[0]}"),
        (status is UNFINISHED, "killed", "the record ends here: the script was killed, or is still running"),
        (status and not is_stopped and cut(repr(status), 2000), "crash", "the script exited with {}"),
        (seen.dead_children, "killed", "{[0]}"),
        (seen.failures, "uncompiled", "some calls silently ran in eager mode"),
        (seen.unreached, "invalid", "it started a Python that fxlab could not reach: {[0]}"),
        (seen.unattached, "invalid", "a detector could not attach to {[0]}"),
        (not seen.torch, "invalid", messages.NO_TORCH),
        (True, "ok", "no thread was seen to fail" + ", until SIGTERM stopped it" * is_stopped),
    ]
    evidence, outcome, detail = next(each for each in candidates if each[0])
    return {"outcome": outcome, "detail": detail.format(evidence)}
