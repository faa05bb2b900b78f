"""The parent of all experiments: imports torch once, then forks a child for each job.

It reads requests on standard input, one a line: `start FOLDER` or `stop FOLDER`. When a child has gone, it
writes `status` in the job's folder. It never runs a tensor operation or touches CUDA, since its children
would hang or fail. When its input closes, for whatever reason, it kills every child and exits.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import io
import json
import os
import pickle
import pkgutil
import select
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from ..files import write_atomically
from ..results import timeline
from ..results.outcomes import Outcome, summary
from .lifetime import die_with_parent

POLL_SECONDS = 0.01
APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
PRELOAD = (
    "torch._dynamo",
    "torch._dynamo.backends.debugging",
    "torch._dynamo.backends.distributed",
    "torch._dynamo.repro.after_dynamo",
    "torch._functorch.aot_autograd",
    "torch._inductor.compile_fx",
    "torch.export._trace",
    "torch.fx.experimental.validator",
    "sympy.tensor.tensor",
    "torch.nn.attention.flex_attention",
)


def _run_job(folder: Path) -> NoReturn:
    try:
        os.setsid()
        die_with_parent()
        write_atomically(folder / "pid", str(os.getpid()))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(folder / "log", APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        stacks = (folder / "stacks").open("w")
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR1, stacks)
        events = os.open(folder / "timeline", APPEND)

        def append(event: timeline.Event) -> None:
            os.write(events, f"{json.dumps(event)}\n".encode())
            if "traceback" in event:
                with (folder / "deaths").open("a", errors="replace") as deaths:
                    deaths.write("{thread} died:\n{traceback}".format_map(event))

        timeline.current = timeline.Timeline(append)
        answer = json.dumps(_call(folder))
        (folder / "answer").write_text(answer)
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # stuck threads must not hold the process open


def _call(folder: Path) -> dict[str, Any]:
    try:
        entry, arguments, working_folder, variables, show_prints = pickle.loads((folder / "job").read_bytes())
        os.chdir(working_folder)
        os.environ.clear()
        os.environ.update(variables, FXLAB_SCRATCH=str(folder))
        if show_prints:  # a buffer would hold them back, and a hang or a crash would lose them
            raw = io.FileIO(1, "w", closefd=False)
            sys.stdout = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
        return pkgutil.resolve_name(f"fxlab.{entry}")(**arguments)
    except Outcome as early:
        causes = {"MainThread": traceback.format_exc()} if early.__cause__ else {}
        return {"outcome": early.outcome, "detail": str(early), "tracebacks": causes}
    except BaseException as error:
        return {
            "outcome": "crash",
            "detail": summary(error),
            "tracebacks": {"MainThread": traceback.format_exc()},
        }


def _end(pid: int) -> int:
    """Kill a child and the compilers that it started, and return its exit status."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(children: dict[Path, int]) -> None:
    requests = os.fdopen(0, "rb", buffering=0)  # unbuffered, so that select() sees every line
    while True:
        if select.select([requests], [], [], POLL_SECONDS if children else None)[0]:
            verb, _, name = os.fsdecode(requests.readline()).rstrip("\n").partition(" ")
            folder = Path(name)
            if verb == "start":
                children[folder] = os.fork() or _run_job(folder)
            elif verb != "stop":
                return
            elif folder in children:
                os.kill(children[folder], signal.SIGUSR1)
                time.sleep(0.3)  # for faulthandler to write every thread's stack
                _end(children.pop(folder))
                write_atomically(folder / "status", "stopped")
        for folder, pid in list(children.items()):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                write_atomically(folder / "status", str(_end(children.pop(folder))))


def _preload() -> None:
    """Some of these imports count the GPUs, which would start CUDA here. A throwaway child counts instead."""
    gc.disable()  # importing makes little garbage, and many collections
    torch: Any = importlib.import_module("torch")
    count_gpus = getattr(torch._C, "_cuda_getDeviceCount", int)
    if (counter := os.fork()) == 0:
        try:
            os._exit(count_gpus())
        finally:
            os._exit(0)
    gpus = max(os.waitstatus_to_exitcode(os.waitpid(counter, 0)[1]), 0)
    with mock.patch.object(torch._C, "_cuda_getDeviceCount", lambda: gpus, create=True):
        for name in PRELOAD:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    gc.freeze()  # or each child's collector would touch, and so copy, every page
    gc.enable()


def main(scratch: str, mode: str) -> None:
    children: dict[Path, int] = {}
    try:
        if mode == "preload":
            _preload()
        Path(scratch, "ready").touch()
        _serve(children)
    finally:
        for pid in children.values():
            _end(pid)
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # tearing torch down takes longer than most experiments


if __name__ == "__main__":
    main(*sys.argv[1:])
