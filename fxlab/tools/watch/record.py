"""A watched process's record: where it goes, and what its outcome is."""

from __future__ import annotations

import contextlib
import glob
import os
import shlex
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...errors import FxlabError, file_errors
from ...guard.services.scopes import in_forked_child
from ...results import Results, load
from ...results.outcomes import cut
from . import messages
from .endings import Endings
from .plan import Plan

STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM)
COUNTS = ("spans", "overlaps", "dead_threads", "threads", "compile_calls", "generator_writes", "checkpoints")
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
        with contextlib.suppress(FxlabError, OSError):
            if (stored := load(path)).header.get("run") == run and stored:
                found[path.name] = stored
                if stored[0].outcome == "killed" and _sigterm_marker(path).stat().st_size:
                    stored[0].update(stored[0].if_stopped)
    return found


def _sigterm_marker(record: Path) -> Path:
    return record.with_name(f".{record.name}.sigterm")


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, 0) if os.name == "posix" else None
        return True
    return False


class Record:
    def __init__(self, plan: Plan, command: list[str], is_child: bool, seen: Callable[[], Any]) -> None:
        self.plan, self.seen, self.first = plan, seen, Path(plan.record or "")
        self.command = shlex.join(
            ["fxlab", "exec", "--watch", *["--no-guard"] * (not plan.guarded), *command]
        )
        self.environment: dict[str, Any] = {}
        self._begin(is_child)
        self.endings = Endings(self.finish, is_child)
        if is_child:
            self.save()
        else:
            self._write(finished=False)
        in_forked_child(self._begin_after_fork)

    def _begin(self, is_child: bool) -> None:
        self.is_child, self.is_written, self._saving = is_child, False, threading.RLock()
        self.path = self.first.with_stem(f"{self.first.stem}.pid{os.getpid()}") if is_child else self.first

    def _begin_after_fork(self) -> None:
        self._begin(is_child=True)
        self.endings.forget(is_child=True)

    def save(self) -> None:
        with contextlib.suppress(FxlabError, OSError):  # a full disk must not fail the run; finish() says so
            if self.is_child:
                self.endings.mark_sigterm_in(_sigterm_marker(self.path))
            self._write(finished=False)

    def finish(self) -> None:
        try:
            if self.is_written:  # a forked child that did nothing of note, such as a data loader's, has none
                self._write(finished=True)
                _sigterm_marker(self.path).unlink(missing_ok=True)
                messages.say(f"the record is in {self.path}")
        except FxlabError as error:
            messages.say(str(error))

    def _write(self, finished: bool) -> None:
        with self._saving:
            result = {"pid": os.getpid(), "torch": self.environment.get("torch"), **self.seen()}
            children = self._settle_children() if finished and not self.is_child else {}
            result["dead_children"] = list(self.endings.dead_children.values())
            if not self.is_child and (too_old := Path(f"{self.first}.{self.plan.run}")).exists():
                result["unreached"] += too_old.read_text().splitlines()  # see boot/sitecustomize.py
                if finished:
                    too_old.unlink()
            outcomes = [self._outcome(result, finished)]
            if not finished:
                result["if_stopped"] = dict(
                    zip(("outcome", "detail"), self._outcome(result, True), strict=True)
                )
            if children and result["torch"] is None:  # it only supervises, so their work is all there is
                result["remedy"] = "guard" if self.plan.guarded else "none"
                outcomes = [] if outcomes[0][1] == messages.NO_TORCH else outcomes
            for name, (child,) in children.items():
                outcomes.append((child.outcome, f"in {name}: {child.detail}"))
                result["remedy"] = "none" if child.remedy == "none" else result["remedy"]
            outcome, detail = min(outcomes, key=lambda pair: WORST_FIRST.index(pair[0]))
            result.update(outcome=outcome, detail=detail, children=list(children))
            header = {"kind": "watch", "command": self.command, "run": self.plan.run}
            Results([result], environment=self.environment, header=header).save(self.path)
            self.is_written = True

    def _settle_children(self) -> dict[str, Results]:
        """A child that a signal ended could not finish its own record."""
        children = of_children(self.first, self.plan.run)
        for name, stored in children.items():
            if "if_stopped" in stored[0] and not _is_alive(stored[0].pid):
                if stored[0].outcome == "killed":
                    self.endings.dead_children.setdefault(stored[0].pid, "a child process died on a signal")
                stored.save(self.first.with_name(name))
                _sigterm_marker(self.first.with_name(name)).unlink(missing_ok=True)
        return children

    def _outcome(self, seen: dict[str, Any], finished: bool) -> tuple[str, str]:
        if crashes := [failure for failure in seen["failures"] if failure["raised"]]:
            return "crash", messages.headline(crashes[0])
        if silent := [failure for failure in seen["failures"] if failure["kind"] != "eager"]:
            return "wrong", messages.headline(silent[0])
        if not finished:
            return "killed", "the record ends here: the script was killed, or is still running"
        if self.endings.status and self.endings.status not in STOPPED:
            return "crash", f"the script exited with {cut(repr(self.endings.status), 2000)}"
        if seen["dead_children"]:
            return "killed", seen["dead_children"][0]
        if seen["failures"] or seen["over_recompile_limit"]:
            return "uncompiled", "some calls silently ran in eager mode"
        if seen["unreached"]:
            return "invalid", f"it started a Python that fxlab could not reach: {seen['unreached'][0]}"
        if seen["unattached"]:
            return "invalid", f"a detector could not attach to {seen['unattached'][0]}"
        if seen["torch"] is None:
            return "invalid", messages.NO_TORCH
        return "ok", "no thread was seen to fail" + ", until SIGTERM stopped it" * (
            self.endings.status in STOPPED
        )
