"""Run a script, a module or any command, with the guard and the watcher ready for when it imports torch."""

from __future__ import annotations

import ast
import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ...errors import file_errors
from .arming import once_torch_is_imported, patch_torch, watch
from .commands import command_line
from .plan import Plan

if TYPE_CHECKING:
    from .watcher import Watcher


def launch(
    program: str,
    arguments: list[str],
    *,
    is_module: bool,
    guarded: bool,
    record: Path | None,
    **options: bool,
) -> int:
    """`options` are the guard's. Returns the exit status."""
    command = None if is_module else command_line([program, *arguments])
    plan, outer = Plan(guarded, None, os.urandom(8).hex(), **options), Plan.inherited()
    is_child = record is None and outer is not None and outer.record is not None
    if record is not None:
        from .record import own_file

        plan = plan._replace(record=str(own_file(record)))
    elif outer and is_child:  # a job that starts itself with `fxlab exec` stays watched
        plan = plan.within(outer)
    watcher = (
        watch(plan, ["-m"] * is_module + [program, *arguments], is_child)
        if not (command and is_child)
        else None
    )
    plan.pass_on()
    if command:
        return _run_command(command, watcher)

    def arm() -> None:
        # Torch reads environment variables as it loads, so the script must be the one to import it.
        once_torch_is_imported(lambda: patch_torch(plan, watcher))

    previous_main = sys.modules["__main__"]  # noqa: F841 - its globals must outlive this call
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = [program, *arguments]
    try:
        if is_module or pkgutil.get_importer(program) is not None:  # a folder or a zip runs its __main__
            _search_first(os.getcwd() if is_module else os.path.abspath(program))
            arm()
            runpy._run_module_as_main(program if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        else:
            _search_first(os.path.dirname(os.path.realpath(program)))
            _run_file(os.path.abspath(program), main, arm)
    except SystemExit as request:
        if watcher:
            watcher.record.endings.status = request.code
        raise
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        if watcher:
            watcher.failed(error, ends_thread=True)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _run_command(command: list[str], watcher: Watcher | None) -> int:
    """Each Python that the command starts picks up the plan. To watch them, we stay to gather records."""
    with file_errors(f"cannot run {command[0]!r}"):
        if watcher is None:
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
            os.execvp(command[0], command)
        child = subprocess.Popen(command, close_fds=False)
    signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
    signal.signal(signal.SIGINT, lambda *_: None)  # a terminal sends Ctrl-C to the child as well
    watcher.record.endings.status = status = child.wait()
    return status if status >= 0 else 128 - status


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _run_file(path: str, main: ModuleType, arm: Callable[[], None]) -> None:
    import __future__

    vars(main).update(
        __file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path)
    )
    body = compile(Path(path).read_bytes(), path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True).body  # type: ignore[attr-defined]
    split = _end_of_environment_setup(body)
    setup = compile(ast.Module(body[:split], []), path, "exec", dont_inherit=True)
    futures = setup.co_flags & __future__.annotations.compiler_flag
    rest = compile(ast.Module(body[split:], []), path, "exec", futures, dont_inherit=True)
    exec(setup, vars(main))
    arm()
    exec(rest, vars(main))


def _end_of_environment_setup(body: list[ast.stmt]) -> int:
    """Scripts often set variables after `import torch`, for parts that load later. The guard loads those."""
    end = 0
    for index, statement in enumerate(body):
        if isinstance(statement, (ast.Assign, ast.Expr)) and ast.unparse(statement).startswith("os.environ"):
            end = index + 1
        elif not isinstance(statement, (ast.Import, ast.ImportFrom)) and not (
            isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        ):
            break
    return end
