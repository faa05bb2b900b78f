"""A plain torch script under a remedy, inside the throwaway process."""

from __future__ import annotations

import functools
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

from ...remedies import Remedy, unwrapped
from ...results import timeline
from ...results.outcomes import Invalid, summary
from ...tools.exec.launcher import launch
from .child import set_up

CHECKERS = ("__main__", "torch.testing", "numpy.testing")


def perform(remedy: str | bytes, path: str | None, text: str | None, options: dict[str, Any]) -> NoReturn:
    """Ends the process as `python` would, so a script's own os._exit() is read in the same way."""
    chosen = set_up(remedy, keep_device_guard=False, device="auto", **options)
    if chosen.warm:
        raise Invalid("this remedy warms up a function that it knows, and a script has none to offer")
    _reach_into_script(chosen)
    if path is None:
        Path(path := os.path.join(os.environ["FXLAB_SCRATCH"], "cell.py")).write_text(text or "", "utf-8")
    sys.path.insert(0, os.path.dirname(path))
    sys.excepthook = lambda _, error, __: _note(error)
    threading.excepthook = lambda died: None if died.exc_type is SystemExit else _note(died.exc_value)
    status: object
    try:
        status = launch(path, [], is_module=False, guarded=False, record=None)
    except SystemExit as request:
        status = request.code or 0
    if not isinstance(status, int):
        print(status)
    threading._shutdown()  # type: ignore[attr-defined]  # the runner's timeout ends this wait
    sys.stdout.flush()
    os._exit(status if isinstance(status, int) else 1)


def _note(error: Any) -> None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own_check = isinstance(error, AssertionError) and frames[-1].f_globals["__name__"].startswith(CHECKERS)
    text = "".join(traceback.format_exception(error))
    timeline.current.note(summary(error), "error", traceback=text, own_check=own_check)


def _reach_into_script(remedy: Remedy) -> None:
    """A hazard calls a remedy's hooks itself. A script knows nothing of them."""
    import torch

    begin, plain_compile = threading.Thread._bootstrap_inner, torch.compile  # type: ignore[attr-defined]

    def begin_with_remedy(thread: threading.Thread) -> None:
        remedy.enter_thread()
        begin(thread)

    def compile_with_remedy(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile_with_remedy, **options)
        return remedy.wrap(plain_compile(model, **options), model)

    remedy.enter_thread()
    threading.Thread._bootstrap_inner = begin_with_remedy  # type: ignore[attr-defined]
    if remedy.wrap is not unwrapped:
        torch.compile = compile_with_remedy
