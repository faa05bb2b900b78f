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
from ...results import Result, Results, load
from ...results.outcomes import cut
from . import messages
from .endings import Endings
from .plan import Plan

STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM)
UNFINISHED = object()  # in place of an exit status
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
                    stored[0].update(_outcome(stored[0], -signal.SIGTERM))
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
            result = Result(self.seen(), pid=os.getpid(), torch=self.environment.get("torch"))
            children = {} if self.is_child else self._hear_of_children(result, finished)
            result.update(dead_children=list(self.endings.dead_children.values()), children=list(children))
            result.update(_outcome(result, self.endings.status if finished else UNFINISHED))
            if children:
                self._answer_for(children, result)
            header = {"kind": "watch", "command": self.command, "run": self.plan.run}
            Results([result], environment=self.environment, header=header).save(self.path)
            self.is_written = True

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
                    self.endings.dead_children.setdefault(stored[0].pid, "a child process died on a signal")
                stored.save(path)
                _sigterm_marker(path).unlink()
        return children

    def _answer_for(self, children: dict[str, Results], result: Result) -> None:
        """Give the first process's `result` the job's worst outcome, and the guard only if all had it."""
        outcomes = [(child.outcome, f"in {name}: {child.detail}") for name, (child,) in children.items()]
        if result.detail != messages.NO_TORCH:  # a process that only supervises needs no torch
            outcomes.insert(0, (result.outcome, result.detail))
        result["outcome"], result["detail"] = min(outcomes, key=lambda pair: WORST_FIRST.index(pair[0]))
        is_guarded = result.remedy == "guard" if result.torch else self.plan.guarded
        all_are_guarded = is_guarded and all(child.remedy == "guard" for (child,) in children.values())
        result["remedy"] = "guard" if all_are_guarded else "none"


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
        (seen.failures or seen.over_recompile_limit, "uncompiled", "some calls silently ran in eager mode"),
        (seen.unreached, "invalid", "it started a Python that fxlab could not reach: {[0]}"),
        (seen.unattached, "invalid", "a detector could not attach to {[0]}"),
        (not seen.torch, "invalid", messages.NO_TORCH),
        (True, "ok", "no thread was seen to fail" + ", until SIGTERM stopped it" * is_stopped),
    ]
    evidence, outcome, detail = next(each for each in candidates if each[0])
    return {"outcome": outcome, "detail": detail.format(evidence)}
