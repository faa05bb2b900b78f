"""Run a script, a module or any command, with the guard and the watcher ready for when it imports torch."""

from __future__ import annotations

import atexit
import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from ...results.showing import say
from ..watch.plan import Plan, own_file
from .arming import once_torch_is_imported, patch_torch, watch
from .commands import command_line
from .lost_pythons import HOW_IT_IS_LOST, mark_as_reached
from .supervisor import run_command


def launch(
    program: str,
    arguments: list[str],
    *,
    is_module: bool,
    guarded: bool,
    record: Path | None,
    **options: Any,
) -> int:
    """`options` are the guard's. Returns the exit status."""
    words = [program, *arguments]
    command, outer = None if is_module else command_line(words), Plan.inherited()
    is_child = not record and bool(outer.record)
    if is_child:  # a job that starts itself with `fxlab exec` stays watched
        plan = outer._replace(guarded=guarded or outer.guarded, options=outer.options | options)
    else:
        plan = Plan(guarded, own_file(record) if record else None, os.urandom(8).hex(), options)
    if guarded:  # only the outermost `exec` speaks
        plan = plan._replace(unguarded_mark=outer.unguarded_mark or _say_at_exit_if_unguarded())
    watched = None if command and is_child else watch(plan, ["-m"] * is_module + words, is_child)
    plan.pass_on()
    if command:
        status = run_command(command)
        if watched:
            watched.status = status
        return status if status >= 0 else 128 - status
    if guarded or watched:
        mark_as_reached()

    # Torch reads environment variables as it loads, so the script must be the one to import it.
    once_torch_is_imported(lambda: patch_torch(plan, watched))
    previous_main = sys.modules["__main__"]  # noqa: F841 - its globals must outlive this call
    main = sys.modules["__main__"] = ModuleType("__main__")
    sys.modules["__mp_main__"] = main  # multiprocessing sets this on import, which the watcher has done
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = words
    try:
        if is_module or pkgutil.get_importer(program) is not None:  # a folder or a zip runs its __main__
            _search_first(os.getcwd() if is_module else os.path.abspath(program))
            runpy._run_module_as_main(program if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        else:
            _search_first(os.path.dirname(os.path.realpath(program)))
            _run_file(os.path.abspath(program), main)
    except SystemExit as request:
        if watched:
            watched.status = request.code
        raise
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        if watched:
            from ..watch import watcher

            watcher.failed(error, ends_thread=True)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _say_at_exit_if_unguarded() -> str:
    """Returns the file that a process deletes once it has the guard."""
    handle, mark = tempfile.mkstemp(prefix="fxlab-unguarded-")
    os.close(handle)
    me, childrens_time = os.getpid(), os.times()[2:4]

    def say_if_unguarded() -> None:
        if os.getpid() == me and os.path.exists(mark):
            os.unlink(mark)
            if os.times()[2:4] != childrens_time:  # a lone script with no torch had nothing to guard
                say(f"none of the job's Pythons had the guard. {HOW_IT_IS_LOST}")

    atexit.register(say_if_unguarded)
    return mark


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _run_file(path: str, main: ModuleType) -> None:
    vars(main).update(
        __file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path)
    )
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
