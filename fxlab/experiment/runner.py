"""Send jobs to a worker process, and turn whatever becomes of them into results."""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import json
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import FxlabError
from ..paths import PACKAGE
from ..privacy import scrub
from ..results import Result
from .interpreters import find_python

START_SECONDS = 300
OLDEST_TORCH = (2, 11)


class Runner:
    """Runs functions of this package in throwaway processes of one Python interpreter."""

    def __init__(self, python: str) -> None:
        self.python = python
        self._parent: _Worker | None = None
        self._busy = threading.Lock()

    @cached_property
    def environment(self) -> dict[str, Any]:
        found = self._submit("experiment.environment:describe", {}, START_SECONDS, fresh=False)
        if "outcome" in found:
            raise FxlabError(f"{self.python} cannot run experiments: {found['detail']}")
        if tuple(map(int, found["torch"].split(".")[:2])) < OLDEST_TORCH:
            raise FxlabError(f"{self.python} has torch {found['torch']}; fxlab needs 2.11 or later")
        return found

    def call(self, target: str, arguments: dict[str, Any], *, timeout: float, fresh: bool = False) -> Result:
        """Call `module:function` in a new process. `fresh` starts one that has imported nothing."""
        version = self.environment["torch"]
        start = time.perf_counter()
        answer = self._submit(target, arguments, timeout, fresh)
        seconds = round(time.perf_counter() - start, 3)
        common = {"torch": version, "outcome": "ok", "detail": "", "seconds": seconds, "tracebacks": {}}
        return Result({**common, "timeline": [], **answer})

    def _submit(self, target: str, arguments: dict[str, Any], timeout: float, fresh: bool) -> dict[str, Any]:
        with self._busy:
            if fresh:
                with contextlib.closing(_Worker(self.python, "bare")) as worker:
                    return worker.run(target, arguments, timeout)
            if self._parent is None or self._parent.process.poll() is not None:
                self.close()
                self._parent = _Worker(self.python, "preload")
            try:
                return self._parent.run(target, arguments, timeout)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        parent, self._parent = self._parent, None
        if parent:
            parent.close()


class _Worker:
    def __init__(self, python: str, mode: str) -> None:
        if not hasattr(os, "fork"):
            raise FxlabError("experiments need fork(): run them on Linux, or under WSL")
        self.scratch = Path(tempfile.mkdtemp(prefix="fxlab-"))
        self.log = self.scratch.with_suffix(".log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [python, "-P", "-m", "fxlab.experiment.worker", str(self.scratch), mode],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=self._environment(),
                start_new_session=True,  # Ctrl-C reaches us alone, and we close the worker in good order
            )
        try:
            if self._reply(START_SECONDS) is None:
                last_words = self.log.read_text(errors="replace").strip().splitlines()[-1:] or ["it gave no answer"]
                raise FxlabError(f"{python} cannot run experiments (Python 3.11+ and torch): {last_words[0]}")
        except BaseException:
            self.close()
            raise
        finally:
            self.log.unlink()

    def _environment(self) -> dict[str, str]:
        # Links lend another interpreter these two packages and nothing else of ours.
        path = self.scratch / "path"
        path.mkdir()
        (path / "fxlab").symlink_to(PACKAGE)
        if (spec := importlib.util.find_spec("cloudpickle")) and spec.origin:
            (path / "cloudpickle").symlink_to(Path(spec.origin).parent)
        return {
            "TORCHINDUCTOR_VEC_ISA_OK": "1",  # skips a probe that takes longer than most compiles
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(path), os.environ.get("PYTHONPATH")])),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking for GPUs must not spoil CUDA for forked children
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }

    def _reply(self, timeout: float) -> dict[str, Any] | None:
        assert self.process.stdout
        ready = select.select([self.process.stdout], [], [], timeout)[0]
        line = self.process.stdout.readline() if ready else ""
        return json.loads(line) if line.startswith("{") else None

    def run(self, target: str, arguments: dict[str, Any], timeout: float) -> dict[str, Any]:
        assert self.process.stdin
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        try:
            (folder / "job").write_bytes(pickle.dumps((target, arguments)))
            self.process.stdin.write(json.dumps({"folder": str(folder), "timeout": timeout}) + "\n")
            self.process.stdin.flush()
            reply = self._reply(timeout + 30)
            if reply is None:
                self.close()
                return {"outcome": "killed", "detail": "the parent of the experiment's process died"}
            return scrub(_collect(folder, reply["status"], timeout))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait(10)
        self.process.stdout.close()
        shutil.rmtree(self.scratch, ignore_errors=True)


def _collect(folder: Path, status: int | None, timeout: float) -> dict[str, Any]:
    def read(name: str) -> str:
        return (folder / name).read_text(errors="replace") if (folder / name).exists() else ""

    events = [json.loads(line) for line in read("timeline").splitlines(keepends=True) if line.endswith("\n")]
    tracebacks = {event["thread"]: event.pop("traceback") for event in events if "traceback" in event}
    if status == 0 and (text := read("answer")):
        answer = json.loads(text)
    elif status is None:
        answer = {"outcome": "hang", "detail": f"still running after {timeout:g} s"}
        tracebacks["every thread"] = read("stacks")
    else:
        cause = f"died on {signal.Signals(-status).name}" if status < 0 else f"exited early with status {status}"
        answer = {"outcome": "killed", "detail": f"the process {cause}"}
        tracebacks["every thread"] = read("stacks") or read("log")[-4000:]
    if events:
        answer["timeline"] = events
    if tracebacks:
        answer["tracebacks"] = {**tracebacks, **answer.get("tracebacks", {})}
    return answer


_runners: dict[str, Runner] = {}


def runner_for(torch: str | None = None, python: str | os.PathLike[str] | None = None) -> Runner:
    """The runner for a torch version or an interpreter; by default, for this interpreter."""
    executable = find_python(torch, python) if torch is not None or python is not None else sys.executable
    return _runners.setdefault(executable, Runner(executable))


@atexit.register
def _close_all() -> None:
    for runner in _runners.values():
        runner.close()
