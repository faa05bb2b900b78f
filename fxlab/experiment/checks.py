"""fxlab check: the user's job twice, plain and guarded, watched and with its compiles held open."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import shlex
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import FxlabError
from ..isolation import usage
from ..isolation.jobs import Job, wait_until
from ..isolation.runner import Runner, runner_for
from ..live import record, verdicts, wording
from ..live.launcher import require_script
from ..live.plan import HOLD_VARIABLE
from ..privacy import scrub
from ..results import Result, Results, load
from ..showing import say
from ..tracebacks import triage

STOP_SECONDS = 20  # from SIGTERM to SIGKILL
IDLE_SECONDS, IDLE_CPU_SECONDS = 60, 1.0

_tell = functools.partial(say, prefix="fxlab check: ")


def check(
    words: list[str],
    *,
    is_module: bool = False,
    python: str | None = None,
    seconds: float | None = None,
    tell: Callable[[str], None] = _tell,
) -> Results:
    if seconds is not None and not 0 < seconds < math.inf:
        raise FxlabError(f"seconds must be a number above 0, not {seconds}")
    if not is_module:
        require_script(words[0])
    runner, job = runner_for(python=python), ["-m"] * is_module + words
    tell(f"this runs `{shlex.join(job)}` twice, plain and guarded. Whatever it does, it does twice.")
    environment, start = runner.environment, time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="fxlab-check-") as folder:
        runs = {}
        for name in ("plain", "guarded"):
            tell(f"the {name} run has begun")
            runs[name] = _run(runner, job, Path(folder), name, seconds)
    about = {"job": shlex.join(job), "torch": environment["torch"], **verdicts.judge(**runs)}
    result = scrub({**about, "seconds": round(time.perf_counter() - start, 1), "runs": runs})
    return Results([result], environment=environment, header={"kind": "check"})


def open_record(path: str | os.PathLike[str]) -> Results:
    stored = load(path)
    children = record.of_children(Path(path), stored.header.get("run", "")).values()
    result = verdicts.as_check(stored, [child[0] for child in children])
    return Results([scrub(dict(result))], environment=stored.environment, header=stored.header, recorded=True)


def _run(runner: Runner, words: list[str], folder: Path, name: str, seconds: float | None) -> verdicts.Run:
    path = folder / f"{name}.json"
    variables = {
        HOLD_VARIABLE: "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        "WORLD_SIZE": "1" if "RANK" in os.environ else None,  # this check is no rank of a larger job
        # A hit in either graph cache skips the trace, and so the race. The two runs share only kernels.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"),
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    }
    command = ["exec", "--record", str(path), *["--no-guard"] * (name == "plain"), *words]
    with runner.server(fresh=True) as server:
        job = Job(
            server, "rig.script:become_fxlab", {"command": command, "variables": variables}, STOP_SECONDS
        )
        ending = _wait(job, path, seconds)
        stacks = _stacks(path)
        if ending and not job.ended():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(job.read("pid")), signal.SIGTERM if ending == "time" else signal.SIGKILL)
        job.wait()
        status, printed = job.read("status"), job.read("log")
        logged = triage(job.folder / "log")
    if not path.exists():
        raise FxlabError(f"the job did not start: {printed.strip() or status}")
    first = load(path)
    processes = [first[0], *(each[0] for each in record.of_children(path, first.header["run"]).values())]
    run = {**verdicts.summarise(processes), "printed": printed[-4000:], "stopped": ending == "time"}
    run["failure"] = _failure(run, ending, status, processes[1:])
    if stacks:
        run["tracebacks"]["every thread"] = stacks
    if ending == "hang":
        run["failures"].append(
            _finding("hang", "hung in a compile, in a trace, or with the GIL held", stacks)
        )
    elif run["failure"] and all(failure["kind"] == "error" for failure in run["failures"]):
        # A segfault or the job's own watchdog leaves its evidence in the output alone.
        for found in logged:
            if found.error == "hang":
                run["failures"].append(_finding("hang", "hung in a compile or a trace", printed))
            elif found.verdict == "thread-bug" and found.error.startswith("Fatal"):
                run["failures"].append(_finding("race-error", f"died: {found.error}", printed))
    return run


def _wait(job: Job, path: Path, seconds: float | None) -> str:
    """Why the job has to be stopped: "time", "hang" or "idle". Nothing if it ended by itself."""
    end, cpu = time.monotonic() + (seconds or math.inf), deque[float](maxlen=IDLE_SECONDS)
    while not wait_until(job.ended, min(1, end - time.monotonic())):
        if _stacks(path):
            time.sleep(0.5)  # for the rest of them
            return "hang"
        if time.monotonic() > end:
            return "time"
        cpu.append(usage.cpu_seconds(int(job.read("pid") or -1)))
        if not seconds and len(cpu) == IDLE_SECONDS and max(cpu) - min(cpu) < IDLE_CPU_SECONDS:
            os.killpg(int(job.read("pid")), signal.SIGURG)  # a watched process answers with its stacks
            time.sleep(0.5)
            return "idle"
    return ""


def _stacks(path: Path) -> str:
    return "".join(file.read_text(errors="replace") for file in path.parent.glob(f"{path.stem}*.stacks"))


def _failure(run: verdicts.Run, ending: str, status: str, children: list[Result]) -> str:
    errors = [wording.headline(failure, alone=True) for failure in run["failures"] if failure["raised"]]
    if ending in ("hang", "idle"):
        return "it hung" + f": nothing ran for {IDLE_SECONDS} s. A server needs --seconds" * (
            ending == "idle"
        )
    if run["dead_threads"]:
        return errors[-1] if errors else "a thread died"
    if not ending and status != "0":
        last_line = [line for line in run["printed"].splitlines() if not line.startswith("fxlab watch:")][-1:]
        how = (
            f"died on {signal.Signals(-int(status)).name}"
            if status[:1] == "-"
            else f"exited with status {status}"
        )
        return "; its last line: ".join([f"it {how}", *last_line])
    return next((f"in a child, {c.detail}" for c in children if c.detail.startswith("the script exited")), "")


def _finding(kind: str, what: str, stacks: str) -> dict[str, Any]:
    lines = dict.fromkeys(wording.users_line(stack) for stack in wording.dumped_stacks(stacks))
    return {
        "kind": kind,
        "thread": "The job",
        "what": what,
        "line": "; ".join(filter(None, lines)),
        "raised": False,
    }
