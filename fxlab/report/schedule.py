"""Run a report's notebooks: two at a time where that spoils no timing, and otherwise one by one."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import nbformat

from ..processes.lifetime import die_with_parent
from ..results.showing import say
from .execute import Executed, execute
from .jupyter import shipped_notebooks, use_own_kernel

LANES = 2
STOP_SECONDS = 30
# The shipped notebooks that time nothing in the quick profile; slowest first, so the lanes end together.
UNTIMED = ("02", "06", "03", "05", "12", "04", "08", "10", "01", "09", "00")


def untimed(paths: list[Path], profile: str, device: str) -> list[Path]:
    """Those that may share the machine. A GPU's memory is not ours to double up on."""
    if profile != "quick" or device != "cpu" or (os.cpu_count() or 1) < LANES:
        return []
    shipped = {path.stem[:2]: path for path in shipped_notebooks()}
    return [shipped[number] for number in UNTIMED if shipped[number] in paths]


def run_all(
    paths: list[Path], paired: list[Path], parameters: dict[str, str], folder: Path
) -> list[Executed]:
    """`paired` are those of `paths` that may run beside each other. The rest follow, each alone.

    Each runs in a process and not a thread, since papermill stops its kernel from a signal handler.
    """
    use_own_kernel()
    waiting = list(dict.fromkeys(paired + paths))
    running: dict[Any, Any] = {}  # each notebook and its process, by the pipe that its page will come through
    pages: dict[Path, Executed] = {}
    try:
        while waiting or running:
            while waiting and len(running) < (LANES if waiting[0] in paired else 1):
                path = waiting.pop(0)
                say(f"running {path.stem}", prefix="")
                progress_bar = sys.stderr.isatty() and (path not in paired or len(paired) == 1)
                near_end, far_end = multiprocessing.Pipe()
                lane = multiprocessing.get_context("fork").Process(
                    target=_lane, args=(far_end, path, parameters, folder, progress_bar)
                )
                lane.start()
                far_end.close()
                running[near_end] = path, lane
            for pipe in wait(running):
                path, lane = running.pop(pipe)
                page = pages[path] = _receive(pipe, path, lane)
                ending = f"FAILED: {page.error}" if page.error else "ok"
                say(f"[{len(pages)}/{len(paths)}] {page.name}: {ending} ({page.seconds:.0f} s)", prefix="")
    finally:
        for _, lane in running.values():
            lane.terminate()
        for pipe, (_, lane) in running.items():
            pipe.poll(STOP_SECONDS)  # it answers or ends once its kernel has gone
            lane.kill()
    return [pages[path] for path in paths]


def _lane(pipe: Connection, *arguments: Any) -> None:
    os.setpgrp()  # Ctrl-C reaches the parent alone, which then stops us once
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        pipe.send(execute(*arguments))
    except (OSError, KeyboardInterrupt) as error:  # a full disk or an interrupt ends the whole report
        pipe.send(error)


def _receive(pipe: Any, path: Path, lane: Any) -> Executed:
    try:
        answer = pipe.recv()
    except EOFError:
        lane.join(STOP_SECONDS)
        error = f"the process that ran it was stopped, with status {lane.exitcode}"
        return Executed(path.stem, nbformat.v4.new_notebook(), error)
    if isinstance(answer, BaseException):
        raise answer
    return answer
