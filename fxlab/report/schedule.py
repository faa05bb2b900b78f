"""Run a report's notebooks: two at a time where that spoils no timing, and otherwise one by one."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import nbformat

from ..processes.lifetime import die_with_parent
from ..results.showing import say
from .execute import Executed, execute
from .jupyter import shipped_notebooks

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
    """`paired` are those of `paths` that may run beside each other. The rest follow, each alone."""
    pages: dict[str, Executed] = {}

    def finish(page: Executed) -> None:
        pages[page.name] = page
        ending = f"FAILED: {page.error}" if page.error else "ok"
        say(f"[{len(pages)}/{len(paths)}] {page.name}: {ending} ({page.seconds:.0f} s)", prefix="")

    if len(paired) > 1:
        _in_lanes(paired, parameters, folder, finish)
    for path in paths:
        if path.stem not in pages:
            say(f"running {path.stem}", prefix="")
            finish(execute(path, parameters, folder, progress_bar=sys.stderr.isatty()))
    return [pages[path.stem] for path in paths]


def _in_lanes(
    paths: list[Path], parameters: dict[str, str], folder: Path, finish: Callable[[Executed], None]
) -> None:
    """Processes and not threads, since papermill stops its kernel from a signal handler."""
    waiting = list(paths)
    running: dict[Any, Path] = {}
    with tempfile.TemporaryDirectory(prefix="fxlab-pages-") as answers:
        try:
            while waiting or running:
                while waiting and len(running) < LANES:
                    path = waiting.pop(0)
                    say(f"running {path.stem}", prefix="")
                    arguments = (path, parameters, folder, Path(answers, path.stem))
                    lane = multiprocessing.get_context("fork").Process(target=_lane, args=arguments)
                    lane.start()
                    running[lane] = path
                wait([lane.sentinel for lane in running], timeout=1)
                for lane in [lane for lane in running if not lane.is_alive()]:
                    finish(_answer(Path(answers, running.pop(lane).stem), lane.exitcode))
        finally:
            for lane in running:
                lane.terminate()
            for lane in running:
                lane.join(STOP_SECONDS)
                lane.kill()


def _lane(path: Path, parameters: dict[str, str], folder: Path, answer: Path) -> None:
    os.setpgrp()  # Ctrl-C reaches the parent alone, which then stops us once
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt, OSError):  # if the disk is full, the parent will say so
        answer.write_bytes(pickle.dumps(execute(path, parameters, folder, progress_bar=False)))


def _answer(answer: Path, status: int) -> Executed:
    if status == 0 and answer.exists():
        return pickle.loads(answer.read_bytes())
    error = f"the process that ran it was stopped, with status {status}"
    return Executed(answer.name, nbformat.v4.new_notebook(), error, 0)
