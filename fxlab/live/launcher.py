"""Run a script or module as `python` would, with the guard and the watcher waiting for its torch."""

from __future__ import annotations

import ast
import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from ..errors import FxlabError
from .arming import once_torch_is_imported, patch_torch, watch
from .plan import Plan


def require_script(program: str) -> None:
    if not os.path.exists(program):
        is_module = shutil.which(program) or (program.isidentifier() and importlib.util.find_spec(program))
        hint = f". To run a module, write: -m {program}" if is_module else ""
        raise FxlabError(f"cannot open {program!r}: no such file{hint}")


def launch(
    program: str,
    arguments: list[str],
    *,
    is_module: bool,
    guarded: bool,
    record: Path | None,
    **options: bool,
) -> int:
    if not is_module:
        require_script(program)
    plan = Plan(guarded, None, os.urandom(8).hex(), **options)
    if record is not None:
        from .record import own_file

        plan = plan._replace(record=str(own_file(record)))
    watcher = watch(plan, ["-m"] * is_module + [program, *arguments], is_child=False)
    plan.pass_on()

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
            watcher.record.exit_status = request.code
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
