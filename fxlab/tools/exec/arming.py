"""Install the guard and the watcher in this process, at the moment when the job imports torch."""

from __future__ import annotations

import ast
import contextlib
import importlib
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...guard.editing.import_hook import AfterImport
from ..watch.plan import Plan
from . import lost_pythons

if TYPE_CHECKING:
    from ..watch.record import Record


def watch(plan: Plan, command: list[str], is_child: bool) -> Record | None:
    """Begin the record of this process, which runs the `command`, if the `plan` asks for one."""
    if plan.record is None:
        return None
    from ..watch import watcher

    return watcher.start(plan, command, is_child)


def patch_torch(plan: Plan, record: Record | None) -> None:
    """Install the guard if the `plan` asks for it, and the watcher's detectors if there is a `record`."""
    if plan.guarded:
        from ... import guard

        guard.install(**plan.options)
        if plan.unguarded_mark:
            with contextlib.suppress(OSError):
                os.unlink(plan.unguarded_mark)
    if record:
        from ..watch import listeners

        listeners.listen()
        record.save()


def once_torch_is_imported(action: Callable[[], object]) -> None:
    """The action imports more of torch, so it must not hold up a thread that is doing the same."""

    def act_without_the_import_lock() -> None:
        bootstrap: Any = importlib._bootstrap  # Python has no public hook for after an import
        lock = bootstrap._get_module_lock("torch")
        if is_held := lock.owner == threading.get_ident():
            lock.release()
        try:
            _after_environment_setup(action)
        except RuntimeError as error:
            if not threading._SHUTTING_DOWN:  # type: ignore[attr-defined]
                raise
            # Dynamo cannot be imported once the main thread has returned, but eager torch still works.
            print(f"fxlab: this process runs unguarded and unwatched: {error}", file=sys.stderr)
        finally:
            if is_held:
                lock.acquire()

    if "torch" in sys.modules:
        action()
    else:
        AfterImport("torch", act_without_the_import_lock)


def _after_environment_setup(action: Callable[[], object]) -> None:
    """Scripts often set variables after `import torch`, for parts that load later. The guard loads those.

    So if the script has such lines still to come, follow it, as a debugger would, until it has passed them.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
    script = next((frame for frame in frames if frame.f_globals.get("__name__") == "__main__"), None)
    last_line = _end_of_environment_setup(script.f_code.co_filename) if script else 0
    if script is None or script.f_lineno >= last_line or sys.gettrace():
        action()
        return

    def follow(frame: Any, event: str, _: object) -> Any:
        if event != "return" and frame.f_lineno <= last_line:
            return follow
        sys.settrace(None)
        frame.f_trace = None
        return action()

    script.f_trace = follow
    sys.settrace(lambda *_: None)


def _end_of_environment_setup(path: str) -> int:
    """The last line that mentions os.environ, before the script at `path` defines or calls anything else."""
    end = 0
    for statement in ast.parse("".join(linecache.getlines(path))).body:
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if isinstance(statement, (ast.Assign, ast.Expr)) and ast.unparse(statement).startswith("os.environ"):
            end = statement.end_lineno or 0
        elif not (is_docstring or isinstance(statement, (ast.Import, ast.ImportFrom))):
            break
    return end


def join_as_child() -> None:
    """A child that never imports torch is left alone, and so is one that is itself an fxlab command."""
    lost_pythons.mark_as_reached()
    plan, command = Plan.inherited(), sys.orig_argv[1:]
    if not _is_fxlab_itself():
        once_torch_is_imported(lambda: patch_torch(plan, watch(plan, command, is_child=True)))


def _is_fxlab_itself() -> bool:
    """Only the program counts, and never its arguments. Python has not yet put a module's name in argv."""
    if sys.argv[0] == "-m":
        module = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
        return module.partition(".")[0] == "fxlab"
    return os.path.basename(sys.argv[0]) == "fxlab"
