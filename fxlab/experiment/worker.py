"""The parent of all experiments: imports torch once, then forks a child for each job.

It reads one job folder per line on standard input, and answers with one JSON line when the child has
gone. It never runs a tensor operation or touches CUDA, since its children would hang or fail. When its
input closes, for whatever reason, it kills the running child's process group and exits.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import pickle
import select
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from . import timeline
from .verdicts import Verdict, summary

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


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def _run_job(folder: Path) -> NoReturn:
    try:
        os.setsid()
        die_with_parent()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        stacks = (folder / "stacks").open("w")
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR1, stacks)
        events = os.open(folder / "timeline", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

        def append(event: timeline.Event) -> None:
            os.write(events, f"{json.dumps(event)}\n".encode())

        timeline.current = timeline.Timeline(append)
        os.environ["FXLAB_SCRATCH"] = str(folder)
        answer = json.dumps(_call(folder))
        (folder / "answer").write_text(answer)
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # stuck threads must not hold the process open


def _call(folder: Path) -> dict[str, Any]:
    try:
        target, arguments = pickle.loads((folder / "job").read_bytes())
        module, _, function = target.partition(":")
        return getattr(importlib.import_module(f"fxlab.{module}"), function)(**arguments)
    except Verdict as verdict:
        causes = {"MainThread": traceback.format_exc()} if verdict.__cause__ else {}
        return {"outcome": verdict.outcome, "detail": str(verdict), "tracebacks": causes}
    except BaseException as error:
        return {"outcome": "crash", "detail": summary(error), "tracebacks": {"MainThread": traceback.format_exc()}}


def _supervise(folder: Path, timeout: float) -> dict[str, Any] | None:
    """Run one job. None means that the client has gone."""
    pid = os.fork()
    if pid == 0:
        _run_job(folder)
    deadline, status, abandoned = time.monotonic() + timeout, None, False
    try:
        while status is None and not abandoned and time.monotonic() < deadline:
            abandoned = bool(select.select([sys.stdin], [], [], 0.005)[0])
            ended, raw = os.waitpid(pid, os.WNOHANG)
            status = os.waitstatus_to_exitcode(raw) if ended else None
        if status is None and not abandoned:
            os.kill(pid, signal.SIGUSR1)
            time.sleep(0.3)  # for faulthandler to write every thread's stack
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)  # compilers that the child started go too
        if status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return None if abandoned else {"status": status}


def main(scratch: str, mode: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # nothing that torch prints may pass for a reply
    try:
        if mode == "preload":
            importlib.import_module("torch")
            for name in PRELOAD:
                with contextlib.suppress(ImportError):
                    importlib.import_module(name)
            gc.freeze()  # or each child's collector would touch, and so copy, every page
        replies.write("{}\n")
        for line in sys.stdin:
            request = json.loads(line)
            reply = _supervise(Path(request["folder"]), request["timeout"])
            if reply is None:
                break
            replies.write(f"{json.dumps(reply)}\n")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # tearing torch down takes longer than most experiments


if __name__ == "__main__":
    main(*sys.argv[1:])
