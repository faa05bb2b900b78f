"""A watched process's record: where it goes, what its outcome is, and hearing that the process ends."""

from __future__ import annotations

import atexit
import contextlib
import functools
import glob
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from ..errors import FxlabError, file_errors
from ..results import Results, load
from . import wording
from .plan import Plan

STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM)
WORST_FIRST = ("crash", "wrong", "killed", "uncompiled", "invalid", "ok")


def own_file(wanted: Path) -> Path:
    """This process's own file. Only an empty file or an earlier record may be written over."""
    path = wanted.absolute()
    rank = os.environ.get("RANK", "")
    if rank.isdigit() and os.environ.get("WORLD_SIZE", "1") != "1":  # torchrun gives all ranks one command
        path = path.parent / f"{path.stem}.rank{rank}{path.suffix}"
    with file_errors(f"cannot use {path} for the record"):
        if path.exists() and not _may_replace(path):
            raise FxlabError(f"--record would overwrite {path}, which is not a watch record; name a new file")
    return path


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(40)
    return not head or (head.startswith(b'{"format": ') and b'"kind": "watch"' in head)


def of_children(first: Path, run: str) -> dict[str, Results]:
    """By file name, the records that this run's other processes have written."""
    found = {}
    for path in sorted(first.parent.glob(f"{glob.escape(first.stem)}.pid*{glob.escape(first.suffix)}")):
        with contextlib.suppress(FxlabError):
            if (stored := load(path)).header.get("run") == run:
                found[path.name] = stored
    return found


class Record:
    def __init__(self, plan: Plan, command: list[str], is_child: bool, seen: Callable[[], Any]) -> None:
        self.plan, self.seen, self.first = plan, seen, Path(plan.record or "")
        self.command = shlex.join(
            ["fxlab", "exec", "--watch", *["--no-guard"] * (not plan.guarded), *command]
        )
        self.environment: dict[str, Any] = {}
        self.begin(is_child)
        self._write(finished=False) if not is_child else self.save()
        os.register_at_fork(after_in_child=lambda: self.begin(is_child=True))
        self._listen_for_the_end()

    def begin(self, is_child: bool) -> None:
        self.is_child, self.is_written, self._saving = is_child, False, threading.RLock()
        self.path = self.first.with_stem(f"{self.first.stem}.pid{os.getpid()}") if is_child else self.first
        self.exit_status: object = None

    def save(self) -> None:
        with contextlib.suppress(FxlabError):  # a full disk must not fail the run; finish() reports it
            self._write(finished=False)

    def finish(self, status: object = None) -> None:
        self.exit_status = self.exit_status or status or getattr(sys, "last_value", None)
        try:
            if self.is_written:  # a forked child that did nothing of note, such as a data loader's, has none
                self._write(finished=True)
                wording.say(f"the record is in {self.path}")
        except FxlabError as error:
            wording.say(str(error))

    def _listen_for_the_end(self) -> None:
        plain_exit, plain_signal = os._exit, signal.signal
        bootstrap = BaseProcess._bootstrap  # type: ignore[attr-defined]

        def exit_now(status: int) -> None:
            try:
                self.finish(status)
            finally:
                plain_exit(status)

        def run_process(*args: Any, **kwargs: Any) -> object:
            self.exit_status = bootstrap(*args, **kwargs)
            return self.exit_status

        def terminated(number: int, _: object) -> None:
            if signal.getsignal(number) is terminated:  # else the job's own handler has merely called it
                try:
                    self.finish(-number)
                finally:
                    plain_signal(number, signal.SIG_DFL)
                    signal.raise_signal(number)

        def set_handler(signalnum: int, handler: Any) -> Any:
            """A server that has shut down puts the default back, and then sends itself the signal again."""
            is_default = signalnum == signal.SIGTERM and handler is signal.SIG_DFL
            return plain_signal(signalnum, terminated if is_default else handler)

        atexit.register(self.finish)
        signal.signal = functools.wraps(plain_signal)(set_handler)
        exit_now.__module__, exit_now.__qualname__ = "os", "_exit"  # so that it still pickles
        os._exit, BaseProcess._bootstrap = exit_now, run_process  # type: ignore[attr-defined, assignment]
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # only the main thread may
                signal.signal(signal.SIGTERM, terminated)

    def _write(self, finished: bool) -> None:
        with self._saving:
            result = {"pid": os.getpid(), "torch": self.environment.get("torch"), **self.seen()}
            outcomes = [self._outcome(result, finished)]
            children = of_children(self.first, self.plan.run) if finished and not self.is_child else {}
            if children and result["torch"] is None:  # it only supervises, so their work is all there is
                result["remedy"] = "guard" if self.plan.guarded else "none"
                outcomes = [] if outcomes[0][1] == wording.NO_TORCH else outcomes
            for name, (child,) in children.items():
                outcomes.append((child.outcome, f"in {name}: {child.detail}"))
                result["remedy"] = "none" if child.remedy == "none" else result["remedy"]
            outcome, detail = min(outcomes, key=lambda pair: WORST_FIRST.index(pair[0]))
            result.update(outcome=outcome, detail=detail, children=list(children))
            header = {"kind": "watch", "command": self.command, "run": self.plan.run}
            Results([result], environment=self.environment, header=header).save(self.path)
            self.is_written = True

    def _outcome(self, seen: dict[str, Any], finished: bool) -> tuple[str, str]:
        if crashes := [failure for failure in seen["failures"] if failure["raised"]]:
            return "crash", wording.headline(crashes[0])
        if silent := [failure for failure in seen["failures"] if failure["kind"] != "eager"]:
            return "wrong", wording.headline(silent[0])
        if not finished:
            return "killed", "the record ends here: the script was killed, or is still running"
        if self.exit_status and self.exit_status not in STOPPED:
            return "crash", f"the script exited with {self.exit_status!r}"
        if seen["failures"] or seen["over_recompile_limit"]:
            return "uncompiled", "some calls silently ran in eager mode"
        if seen["unreached"]:
            return "invalid", f"it started a Python that fxlab could not reach: {seen['unreached'][0]}"
        if seen["torch"] is None:
            return "invalid", wording.NO_TORCH
        return "ok", "no thread was seen to fail" + ", until SIGTERM stopped it" * (
            self.exit_status in STOPPED
        )
