"""Run functions of this package in throwaway processes, and turn whatever becomes of them into results."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

from ..errors import FxlabError
from ..results import Result
from .interpreters import OLDEST_TORCH, find_python
from .jobs import START_SECONDS, ForkServer, Job, torch_variables


class Runner:
    """The experiments of one Python interpreter."""

    def __init__(self, python: str) -> None:
        self.python = python
        self._parent: ForkServer | None = None
        self._busy = threading.RLock()
        atexit.register(self.close)

    @cached_property
    def environment(self) -> dict[str, Any]:
        with self.server() as server:
            found = Job(server, "results.environment:describe", {}, START_SECONDS).answer()
        if "outcome" in found:
            raise FxlabError(f"{self.python} cannot run experiments: {found['detail']}")
        if tuple(map(int, found["torch"].split(".")[:2])) < OLDEST_TORCH:
            raise FxlabError(f"{self.python} has torch {found['torch']}; fxlab needs 2.11 or later")
        return found

    @contextlib.contextmanager
    def server(self, fresh: bool = False) -> Iterator[ForkServer]:
        """The parent that has imported torch; or, if `fresh`, a new one that has imported nothing."""
        if fresh:
            with contextlib.closing(ForkServer(self.python, preload=False)) as server:
                yield server
            return
        with self._busy:
            if not (
                self._parent and self._parent.alive and self._parent.torch_variables == torch_variables()
            ):
                self.close()
                self._parent = ForkServer(self.python, preload=True)
            try:
                yield self._parent
            except BaseException:
                self.close()  # which ends every job that is still running
                raise

    def call(
        self,
        entry: str,
        arguments: dict[str, Any],
        *,
        timeout: float,
        fresh: bool = False,
        show_prints: bool = False,
    ) -> Result:
        """With `show_prints`, what the function prints is shown, and its end is the result's `printed`."""
        assert self.environment  # its cost belongs to no experiment
        start = time.perf_counter()
        with self.server(fresh) as server:
            answer = Job(server, entry, arguments, timeout, show_prints).answer()
        return self.result(answer, time.perf_counter() - start)

    def result(self, answer: dict[str, Any], seconds: float) -> Result:
        return Result(
            {
                "torch": self.environment["torch"],
                "outcome": "ok",
                "detail": "",
                "seconds": round(seconds, 3),
                "tracebacks": {},
                "timeline": [],
                **answer,
            }
        )

    def close(self) -> None:
        parent, self._parent = self._parent, None
        if parent:
            parent.close()


_runner_of = cache(Runner)


def runner_for(torch: str | None = None, python: str | os.PathLike[str] | None = None) -> Runner:
    """The runner for a torch version or an interpreter; by default, for this interpreter."""
    return _runner_of(find_python(torch, python))
