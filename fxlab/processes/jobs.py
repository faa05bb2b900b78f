"""The client's end of a server process, and of the jobs that it runs."""

from __future__ import annotations

import codecs
import contextlib
import importlib.util
import json
import os
import pickle
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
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
# Torch and its thread pools read these as they load. The one left out is set by torch, and read at each use.
READ_ON_IMPORT = re.compile("(?!TORCHINDUCTOR_CACHE_DIR)(TORCH|PYTORCH|OMP_|MKL_)")


def wait_until(condition: Callable[[], bool], timeout: float, poll: float = 0.005) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(poll)
    return True


def torch_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if READ_ON_IMPORT.match(name)}


class ForkServer:
    def __init__(self, python: str, preload: bool) -> None:
        self.scratch, self.torch_variables = Path(tempfile.mkdtemp(prefix="fxlab-")), torch_variables()
        # Links lend another interpreter these two packages and nothing else of ours.
        self._lent = self.scratch / "path"
        self._lent.mkdir()
        (self._lent / "fxlab").symlink_to(PACKAGE)
        if (spec := importlib.util.find_spec("cloudpickle")) and spec.origin:
            (self._lent / "cloudpickle").symlink_to(Path(spec.origin).parent)
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                [
                    python,
                    "-P",
                    "-m",
                    "fxlab.processes.fork_server",
                    self.scratch,
                    "preload" if preload else "bare",
                ],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                env=self.variables(),
                start_new_session=True,  # Ctrl-C reaches us alone, and we close the server in good order
            )
            try:
                ready = self.scratch / "ready"
                wait_until(lambda: ready.exists() or not self.alive, START_SECONDS)
                if not ready.exists():
                    log.seek(0)
                    said = log.read().decode(errors="replace").strip()
                    cause = said.rpartition("\n")[2] or "it gave no answer"
                    raise FxlabError(
                        f"{python} cannot run experiments, which need Python 3.11+ and torch: {cause}"
                    )
            except BaseException:
                self._process.kill()
                self.close()
                raise

    def variables(self) -> dict[str, str]:
        return {
            "TORCHINDUCTOR_VEC_ISA_OK": "1",  # skips a probe that takes longer than most compiles
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(self._lent), os.environ.get("PYTHONPATH")])),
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
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=10)  # which closes its input
        self._process.kill()
        self._process.wait(10)
        shutil.rmtree(self.scratch, ignore_errors=True)


class Job:
    """A call to `module:function` of this package, running in a child of the server.

    It has this process's present folder and variables. With `show_prints`, what it prints is shown at once.
    """

    def __init__(
        self,
        server: ForkServer,
        entry: str,
        arguments: dict[str, Any],
        timeout: float,
        show_prints: bool = False,
    ) -> None:
        self._server, self._timeout, self._show_prints = server, timeout, show_prints
        self.folder = Path(tempfile.mkdtemp(dir=server.scratch))
        self._bytes_read: Counter[str] = Counter()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a read may end inside a character
        self.seconds = 0.0  # spent waiting for it
        job = entry, arguments, os.getcwd(), server.variables(), show_prints
        (self.folder / "job").write_bytes(pickle.dumps(job))
        self.while_waiting: Callable[[], None] = lambda: None
        server.send("start", self.folder)

    def ended(self) -> bool:
        return (self.folder / "status").exists() or not self._server.alive

    def succeeded(self) -> bool:
        return "outcome" not in self._ending()

    def _read_new(self, name: str) -> bytes:
        """Polled while a benchmark is being timed, so it reads only what the job has added to the file."""
        with contextlib.suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
            file.seek(self._bytes_read[name])
            new = file.read()
            self._bytes_read[name] += len(new)
            return new
        return b""

    def wait(self, signal_file: str = "status", announce_deaths: bool = False) -> None:
        """Until the job writes that file, or ends. If it takes too long it is stopped, as a hang."""

        def arrived() -> bool:
            there = (self.folder / signal_file).exists() or self.ended()
            self.while_waiting()
            if announce_deaths and (deaths := self._read_new("deaths")):
                say(deaths.decode(errors="replace"), prefix="")
            if self._show_prints and (new := self._read_new("log")):
                print(self._decoder.decode(new), end="", flush=True)
            return there

        start = time.perf_counter()
        try:
            if not wait_until(arrived, self._timeout):
                self._server.send("stop", self.folder)
                wait_until(self.ended, 30)
        finally:
            self.seconds += time.perf_counter() - start
            arrived()  # for what it printed just before an interrupt or a stop

    def answer(self) -> dict[str, Any]:
        self.wait()
        events = [json.loads(line) for line in self.read("timeline").split("\n")[:-1]]  # a kill may cut one
        tracebacks = {event["thread"]: event.pop("traceback") for event in events if "traceback" in event}
        answer = self._ending()
        if self._show_prints:
            answer["printed"] = self.printed()
        if events:
            answer["timeline"] = events
        if tracebacks:
            answer["tracebacks"] = {**tracebacks, **answer.get("tracebacks", {})}
        shutil.rmtree(self.folder, ignore_errors=True)
        return scrub(answer)

    def _ending(self) -> dict[str, Any]:
        """What the function returned, or else what became of its process."""
        status = self.read("status")
        if status == "0" and (text := self.read("answer")):
            return json.loads(text)
        stacks = self.read("stacks") or self.printed()
        found: dict[str, Any] = {"outcome": "killed", "detail": "", "tracebacks": {"every thread": stacks}}
        if status == "stopped":
            found.update(outcome="hang", detail=f"still running after {self._timeout:g} s")
        elif not status:
            found.update(detail="the parent of the experiment's process died")
        elif (code := int(status)) < 0:
            found.update(detail=f"the process died on {signal_name(-code)}")
        elif code and "(most recent call first)" in stacks:
            found.update(outcome="hang", detail="it gave up waiting, and printed every thread's stack")
        else:
            found.update(detail=f"the process exited early, with status {code}", exit_status=code)
        return found

    def read(self, name: str) -> str:
        path = self.folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    def printed(self) -> str:
        """The end of the job's output, which may be far too large to read whole."""
        with contextlib.suppress(FileNotFoundError), (self.folder / "log").open("rb") as log:
            skipped = log.seek(max(log.seek(0, os.SEEK_END) - OUTPUT_BYTES, 0))
            mark = f"[... {skipped:,} earlier bytes cut ...]\n" if skipped else ""
            return mark + log.read(OUTPUT_BYTES).decode(errors="replace")
        return ""
