"""fxlab check: the user's job twice, plain and guarded, watched and with its compiles held open."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import shlex
import shutil
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from traceback import FrameSummary
from typing import Any

from ...errors import FxlabError
from ...processes import usage
from ...processes.jobs import Job, wait_until
from ...processes.lifetime import signal_name
from ...processes.runner import Runner, runner_for
from ...results import Result, Results, load
from ...results.outcomes import summary
from ...results.privacy import without_escape_codes
from ..triage import triage
from ..watch.accepting import ACCEPT_VARIABLE
from ..watch.call_sites import users_line
from ..watch.messages import headline
from ..watch.plan import HOLD_VARIABLE
from ..watch.record import of_children
from . import text, verdicts
from .explanations import EXPLANATIONS
from .shapes import Run

STOP_SECONDS = 20  # from SIGTERM to SIGKILL
IDLE_SECONDS, IDLE_CPU_SECONDS = 60, 1.0
PROGRESS_SECONDS = 10
STOPS = {"hang": "it hung", "idle": f"it hung: nothing ran for {IDLE_SECONDS} s. A server needs --seconds"}
VARIABLES = {
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
    # A hit in either graph cache skips the trace, and so the race. The two runs share only kernels.
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
}

Tell = Callable[[str], None]


def check(
    words: list[str],
    *,
    is_module: bool = False,
    python: str | None = None,
    seconds: float | None = None,
    folder: Path | None = None,
    guarded_only: bool = False,
    as_is: bool = False,
    own_rng: bool = False,
    patches: Sequence[str] = (),
    accept: Sequence[str] = (),
    tell: Tell | None = None,
) -> Results:
    """Run the job that `words` start, in `folder`, and judge it.

    `patches` are the --only and --skip flags for the guarded run. `tell` hears of progress, and where output
    is kept. The other arguments are the command's options.
    """
    if as_is and (guarded_only or own_rng or patches):
        raise FxlabError(
            "--as-is adds no guard, so it rules out --guarded-only, --own-rng, --only and --skip"
        )
    if seconds is not None and not 0 < seconds < math.inf:
        raise FxlabError(f"seconds must be a number above 0, not {seconds}")
    for rule in accept:
        kind, has_place, _ = rule.partition(":")
        if rule != "no-overlap" and not (has_place and kind in EXPLANATIONS):
            raise FxlabError(
                f"--accept takes no-overlap or KIND:FILE:LINE, not {rule!r}. Kinds: {', '.join(EXPLANATIONS)}"
            )
    runner, job = runner_for(python=python), shlex.join(["-m"] * is_module + words)
    search = os.pathsep.join([os.path.dirname(runner.python)] * bool(python) + os.get_exec_path())
    flags = {}
    if not guarded_only:
        flags["as-is"] = ["--no-guard"]
    if not as_is:
        flags["guarded"] = ["--own-rng"] * own_rng + [*patches]
    keep_output, tell = tell is not None, tell or (lambda _: None)
    twice = "twice: without fxlab's guard, and then with it. Whatever it does, it does twice"
    tell(f"this runs `{job}` {twice if len(flags) > 1 else 'once'}.")
    variables = {**VARIABLES, "PATH": search, ACCEPT_VARIABLE: "\n".join(accept)}
    if "RANK" in os.environ:
        variables["WORLD_SIZE"] = "1"  # this check is no rank of a larger job
    environment, start = runner.environment, time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="fxlab-check-") as scratch:
        variables |= {HOLD_VARIABLE: scratch, "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/cache"}
        runs = {}
        for number, (name, options) in enumerate(flags.items(), 1):
            # Only a run's end shows whether it was plain, or the job installed a guard of its own.
            tell(f"run {number} of {len(flags)} has begun")
            path = Path(scratch, f"run-{number}.json")
            command = ["exec", "--record", str(path), *options, "-m" if is_module else "--", *words]
            how = {"command": command, "variables": variables, "folder": str(folder or ".")}
            run = _run(runner, how, path, seconds, tell)
            is_plain = name == "as-is" and not as_is and not run["guards"]
            runs["plain" if is_plain else name] = run
        result = Result(job=job, torch=environment["torch"], **verdicts.judge(runs, accept))
        if keep_output and (result.findings or result.errors or result.verdict == "fails-anyway"):
            kept = tempfile.mkdtemp(prefix="fxlab-output-")
            logs = [str(shutil.move(log, kept)) for log in Path(scratch).glob("*.log")]
            tell(f"the job's whole output is in {' and '.join(sorted(logs))}")
    result.update(seconds=round(time.perf_counter() - start, 1), runs=runs)
    return Results([result], environment=environment, header={"kind": "check"})


def open_record(path: str | os.PathLike[str]) -> Results:
    """Open the saved check, or the record of `fxlab exec --watch`, at `path`."""
    stored = load(path)
    if (kind := stored.header.get("kind")) not in ("check", "watch") or len(stored) != 1:
        raise FxlabError(f"this holds {kind!r} results, not a check or a watch record")
    try:
        if kind == "watch":
            stored[0] = verdicts.of_watch(stored.command, _with_children(stored, Path(path)))
        text.for_terminal(stored[0])  # reads every part that a page or a notebook will
    except (AttributeError, LookupError, TypeError) as error:
        raise FxlabError(f"{path} is damaged, and cannot be read as a record: {summary(error)}") from error
    return stored


def _with_children(first: Results, path: Path) -> list[Result]:
    """The record of each of a job's processes, given the `first` one's, which is at `path`."""
    return [first[0], *(each[0] for each in of_children(path, first.header.get("run", "")).values())]


def _run(runner: Runner, how: dict[str, Any], path: Path, seconds: float | None, tell: Tell) -> Run:
    """Run the job once. `how` has keeper.keep()'s arguments, and its record comes to `path`."""
    with runner.server(fresh=True) as server:
        job = Job(server, "tools.check.keeper:keep", how, timeout=0)  # _wait decides
        try:
            stop = _wait(job, path, seconds, tell)
            stacks = _stacks(path)
            if stop:
                _stop(job, path, signal.SIGTERM)
        except KeyboardInterrupt:
            tell(f"asking the job to stop. It has {STOP_SECONDS} s; press Ctrl-C again to kill it")
            _stop(job, path, signal.SIGINT)
            raise
        finally:
            _stop(job, path, signal.SIGKILL)
        status, printed = job.read("exit") or job.read("status"), without_escape_codes(job.printed())
        log = shutil.move(job.folder / "log", path.with_suffix(".log"))
    if not path.exists():
        raise FxlabError(f"the job did not start: {printed.strip() or status}")
    processes = _with_children(load(path), path)
    run = verdicts.summarise(processes)
    run.update(printed=printed[-4000:], stopped=stop == "time", hung=stop in ("hang", "idle"))
    # `ending` is in our own words, so it can be sent. `failure` also quotes the job.
    run["ending"] = run["failure"] = STOPS.get(stop) or _ending(run, "0" if stop else status, processes)
    run["stood_at"] = _places(stacks or printed) if run["ending"] else []
    if stacks:
        run["tracebacks"]["every thread"] = stacks
    if stop == "hang":
        _add_finding(run, "hang", "hung in a compile, in a trace, or with the GIL held")
    elif run["ending"]:
        errors = [headline(failure, alone=True) for failure in run["failures"] if failure["raised"]]
        run["failure"] = ". ".join([run["ending"], *(errors or text.own_output(run))[-1:]])
        if all(failure["kind"] == "error" for failure in run["failures"]):
            _add_what_the_output_shows(run, log)
    return run


def _add_what_the_output_shows(run: Run, log: Any) -> None:
    """A segfault or the job's own watchdog leaves its evidence in the output alone."""
    for found in triage(log):
        if found.error == "hang":
            run["hung"] = True
            _add_finding(run, "hang", "hung in a compile or a trace")
        elif found.error.startswith("Fatal") and found.verdict == "thread-bug":
            _add_finding(run, "race-error", f"died: {found.error}. {found.reason}")
        elif found.hazards or found.verdict == "not-a-race":
            run["failure"] = f"{run['failure'].rstrip('.')}. {found.reason} {found.advice}"
            return


def _add_finding(run: Run, kind: str, what: str) -> None:
    """A finding about the whole job, and about no thread of it."""
    run["failures"].append({"kind": kind, "thread": "the job", "what": what, "raised": False})


def _stop(job: Job, path: Path, number: int) -> None:
    """Signal every process of the job, even those that have left its session, and give them time to end."""
    keeper = int(job.read("pid") or -1)

    def processes() -> set[int]:
        return {*usage.family(keeper), *usage.started_with(f"{HOLD_VARIABLE}={path.parent}")} - {keeper}

    for pid in processes():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
    wait_until(lambda: not processes(), STOP_SECONDS, poll=0.05)


def _wait(job: Job, path: Path, seconds: float | None, tell: Tell) -> str:
    """Why the job has to be stopped: "time", "hang" or "idle". Nothing if it ended by itself."""
    end, cpu = time.monotonic() + (seconds or math.inf), deque[float](maxlen=IDLE_SECONDS)
    for elapsed in itertools.count(1):
        if wait_until(lambda: bool(job.read("exit")) or job.ended(), min(1, end - time.monotonic())):
            break
        if _stacks(path):
            time.sleep(0.5)  # for the rest of them
            return "hang"
        if path.with_suffix(".raised").exists():  # others may wait for ever for the thread that we stopped
            end = min(end, time.monotonic() + STOP_SECONDS)
        if time.monotonic() > end:
            return "time"
        if elapsed % PROGRESS_SECONDS == 0:
            tell(f"it has gone on for {elapsed} s")
        keeper = int(job.read("pid") or -1)
        cpu.append(usage.cpu_seconds(keeper))
        if not seconds and len(cpu) == IDLE_SECONDS and max(cpu) - min(cpu) < IDLE_CPU_SECONDS:
            os.killpg(keeper, signal.SIGURG)  # a watched process answers with its stacks
            time.sleep(0.5)
            return "idle"
    return ""


def _stacks(path: Path) -> str:
    return "".join(file.read_text(errors="replace") for file in path.parent.glob(f"{path.stem}*.stacks"))


def _ending(run: Run, status: str, processes: list[Result]) -> str:
    """How a job that did not hang has failed, if it has."""
    if status.startswith("-"):
        return f"it died on {signal_name(-int(status))}"
    if status != "0":
        return f"it exited with status {status}"
    if run["dead_threads"]:
        return "an error ended one of its threads"
    if not run["stopped"] and any(child.detail.startswith("the script exited") for child in processes[1:]):
        return "a child process exited with an error"
    return next((death for process in processes for death in process.dead_children), "")


def _places(stacks: str) -> list[str]:
    """The user's line in each stack that faulthandler has dumped."""
    lines = []
    for dump in stacks.split("(most recent call first)")[1:]:
        frames = re.findall(r'File "(.*)", line (\d+) in (.*)', dump)[::-1]
        lines.append(users_line([FrameSummary(path, int(line), name) for path, line, name in frames]))
    return list(dict.fromkeys(filter(None, lines)))
