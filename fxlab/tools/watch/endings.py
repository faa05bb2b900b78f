"""Hear that a watched process ends, or that one of its children dies, however that comes about."""

from __future__ import annotations

import atexit
import faulthandler
import functools
import os
import signal
import subprocess
from multiprocessing.process import BaseProcess
from pathlib import Path
from signal import SIG_DFL, SIGTERM
from signal import signal as set_handler  # the plain one, whatever takes its place
from typing import Any

from ...processes.lifetime import signal_name

ORDINARY_SIGNALS = ("SIGTERM", "SIGINT", "SIGPIPE")  # how a job stops a child that it no longer needs


class Endings:
    """The base of a record. It calls finish() at the end, and keeps the exit status."""

    def __init__(self, is_child: bool) -> None:
        self.begin(is_child)
        atexit.register(self.finish)
        self._hear_exits()
        if os.name == "posix":
            self._hear_children()
        signal.signal = functools.wraps(signal.signal)(
            lambda signalnum, handler: self._set(signalnum, handler)
        )
        if not is_child and signal.getsignal(SIGTERM) is SIG_DFL:
            set_handler(SIGTERM, self._terminated)

    def begin(self, is_child: bool) -> None:
        """Start afresh, as a forked child must."""
        self.is_child = is_child
        self.status: object = None
        self.dead_children: dict[int, str] = {}
        self._marker: int | None = None
        if is_child and os.name == "posix":
            faulthandler.unregister(SIGTERM)
            if signal.getsignal(SIGTERM) == self._terminated:
                set_handler(SIGTERM, SIG_DFL)

    def finish(self) -> None:
        raise NotImplementedError

    def mark_sigterm_in(self, path: Path) -> None:
        """A Python handler would not run until a long tensor operation had ended, and terminate() would wait.

        So a child has none. Instead faulthandler writes to this file, and lets the signal take its course.
        """
        if self._marker is None and os.name == "posix":
            self._marker = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            faulthandler.register(SIGTERM, self._marker, all_threads=False, chain=True)

    def _set(self, number: int, handler: Any) -> Any:
        """A server that has shut down puts the default back, and then sends itself the signal again."""
        if number != SIGTERM:
            return set_handler(number, handler)
        if self._marker is None:
            is_ours = handler is SIG_DFL and not self.is_child
            return set_handler(number, self._terminated if is_ours else handler)
        faulthandler.unregister(number)
        try:
            return set_handler(number, SIG_DFL if handler == self._terminated else handler)
        finally:
            faulthandler.register(number, self._marker, all_threads=False, chain=True)

    def _terminated(self, number: int, _: object) -> None:
        if signal.getsignal(number) == self._terminated:  # else the job's own handler has merely called it
            try:
                self.status = self.status or -number
                self.finish()
            finally:
                set_handler(number, SIG_DFL)
                signal.raise_signal(number)

    def _hear_exits(self) -> None:
        plain_exit, bootstrap = os._exit, BaseProcess._bootstrap  # type: ignore[attr-defined]

        def exit_now(status: int) -> None:
            try:
                self.status = self.status or status
                self.finish()
            finally:
                plain_exit(status)

        def run_process(*args: Any, **kwargs: Any) -> object:
            self.status = bootstrap(*args, **kwargs)
            return self.status

        exit_now.__module__, exit_now.__qualname__ = "os", "_exit"  # so that it still pickles
        os._exit, BaseProcess._bootstrap = exit_now, run_process  # type: ignore[attr-defined, assignment]

    def _hear_children(self) -> None:
        waitpid, handle = os.waitpid, subprocess.Popen._handle_exitstatus  # type: ignore[attr-defined]

        def note(pid: int, status: int) -> tuple[int, int]:
            name = pid and os.WIFSIGNALED(status) and signal_name(os.WTERMSIG(status))
            if name and name not in ORDINARY_SIGNALS:
                self.dead_children[pid] = f"a child process died on {name}"
            return pid, status

        os.waitpid = functools.wraps(waitpid)(lambda pid, options: note(*waitpid(pid, options)))
        # Popen.poll() kept the original waitpid when subprocess was imported.
        subprocess.Popen._handle_exitstatus = lambda child, status: handle(child, note(child.pid, status)[1])  # type: ignore[attr-defined]
