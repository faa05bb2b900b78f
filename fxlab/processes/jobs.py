"""The client's end of a server process, and of the jobs that it runs."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import pickle
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import FxlabError
from ..paths import PACKAGE
from ..results.privacy import scrub
from ..results.showing import say
from .lifetime import signal_name

START_SECONDS = 300
OUTPUT_BYTES = 20_000


def wait_until(condition: Callable[[], bool], timeout: float, poll: float = 0.005) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(poll)
    return True


class ForkServer:
    def __init__(self, python: str, preload: bool) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="fxlab-"))
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                [
                    python,
                    "-P",
                    "-m",
                    "fxlab.processes.fork_server",
                    str(self.scratch),
                    "preload" if preload else "bare",
                ],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                env=self._environment(),
                start_new_session=True,  # Ctrl-C reaches us alone, and we close the server in good order
            )
            try:
                ready = self.scratch / "ready"
                wait_until(lambda: ready.exists() or not self.alive, START_SECONDS)
                if not ready.exists():
                    log.seek(0)
                    said = log.read().decode(errors="replace").strip().splitlines()
                    cause = said[-1] if said else "it gave no answer"
                    raise FxlabError(
                        f"{python} cannot run experiments, which need Python 3.11+ and torch: {cause}"
                    )
            except BaseException:
                self._process.kill()
                self.close()
                raise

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
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, verb: str, folder: Path) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # the job reports that its parent died
            self._process.stdin.write(os.fsencode(f"{verb} {folder}\n"))

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait(10)
        shutil.rmtree(self.scratch, ignore_errors=True)


class Job:
    """A call to `module:function` of this package, running in a child of the server."""

    def __init__(self, server: ForkServer, entry: str, arguments: dict[str, Any], timeout: float) -> None:
        self._server, self._timeout = server, timeout
        self.folder = Path(tempfile.mkdtemp(dir=server.scratch))
        self._events: list[dict[str, Any]] = []
        self._bytes_read = 0  # of the timeline
        self.seconds = 0.0  # spent waiting for it
        (self.folder / "job").write_bytes(pickle.dumps((entry, arguments)))
        self.while_waiting: Callable[[], None] = lambda: None
        server.send("start", self.folder)

    def ended(self) -> bool:
        return (self.folder / "status").exists() or not self._server.alive

    def succeeded(self) -> bool:
        return self.read("status") == "0" and "outcome" not in json.loads(
            self.read("answer") or '{"outcome": 0}'
        )

    def _read_new_events(self) -> list[dict[str, Any]]:
        """Polled while a benchmark is being timed, so it reads only what the job has added."""
        path = self.folder / "timeline"
        if not path.exists() or path.stat().st_size == self._bytes_read:
            return []
        with path.open("rb") as file:
            file.seek(self._bytes_read)
            lines = [line for line in file.read().splitlines(True) if line.endswith(b"\n")]
        self._bytes_read += sum(map(len, lines))
        new = [json.loads(line) for line in lines]
        self._events += new
        return new

    def _announce_deaths(self) -> None:
        for event in self._read_new_events():
            if "traceback" in event:
                say(f"{event['thread']} died:\n{event['traceback']}", prefix="")

    def wait(self, signal_file: str = "status", announce_deaths: bool = False) -> None:
        """Until the job writes that file, or ends. If it takes too long it is stopped, as a hang."""

        def arrived() -> bool:
            there = (self.folder / signal_file).exists() or self.ended()
            self.while_waiting()
            if announce_deaths:
                self._announce_deaths()
            return there

        start = time.perf_counter()
        if not wait_until(arrived, self._timeout):
            self._server.send("stop", self.folder)
            wait_until(self.ended, 30)
        self.seconds += time.perf_counter() - start

    def answer(self, printed: bool = False) -> dict[str, Any]:
        self.wait()
        self._read_new_events()
        events = self._events
        tracebacks = {event["thread"]: event.pop("traceback") for event in events if "traceback" in event}
        status, text = self.read("status"), self.read("answer")
        answer = json.loads(text) if status == "0" and text else self._abnormal_end(status)
        if printed:
            answer["printed"] = self.printed()
        if events:
            answer["timeline"] = events
        if tracebacks:
            answer["tracebacks"] = {**tracebacks, **answer.get("tracebacks", {})}
        shutil.rmtree(self.folder, ignore_errors=True)
        return scrub(answer)

    def _abnormal_end(self, status: str) -> dict[str, Any]:
        stacks = self.read("stacks") or self.printed()
        if status.isdigit() and status != "0" and "(most recent call first)" in stacks:
            detail = "it gave up waiting, and printed every thread's stack"
            return {"outcome": "hang", "detail": detail, "tracebacks": {"every thread": stacks}}
        if status == "stopped":
            outcome, detail = "hang", f"still running after {self._timeout:g} s"
        elif not status:
            outcome, detail = "killed", "the parent of the experiment's process died"
        elif int(status) < 0:
            outcome, detail = "killed", f"the process died on {signal_name(-int(status))}"
        else:
            outcome, detail = "killed", f"the process exited early, with status {status}"
        exited = {"exit_status": int(status)} if status.isdigit() else {}
        return {"outcome": outcome, "detail": detail, "tracebacks": {"every thread": stacks}, **exited}

    def read(self, name: str) -> str:
        path = self.folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    def printed(self) -> str:
        """The end of the job's output, which may be far too large to read whole."""
        with contextlib.suppress(FileNotFoundError), (self.folder / "log").open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - OUTPUT_BYTES, 0))
            return log.read(OUTPUT_BYTES).decode(errors="replace")
        return ""
