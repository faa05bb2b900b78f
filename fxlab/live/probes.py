"""Where the watcher listens. None of these places is on the path of a warm call."""

from __future__ import annotations

import functools
import os
import sys
import threading
from concurrent.futures import Future
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch.fx import Tracer

from ..environment import describe
from .watcher import Watcher


def attach(watcher: Watcher) -> None:
    watcher.environment = describe()
    compiling = threading.local()

    def compile_frame(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        compiling.name = f"{code.co_name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
        with watcher.span("compile", compiling.name):
            return original(code, *args, **kwargs)

    def trace(original: Any, tracer: Any, root: Any, *args: Any, **kwargs: Any) -> Any:
        with watcher.span("trace", getattr(root, "__name__", type(root).__name__)):
            return original(tracer, root, *args, **kwargs)

    def check_limit(original: Any, *args: Any, **kwargs: Any) -> Any:
        exceeded, limit = answer = original(*args, **kwargs)
        if exceeded:
            watcher.hit_recompile_limit(getattr(compiling, "name", "a function"), limit)
        return answer

    def thread_died(original: Any, thread: threading.Thread) -> None:
        error = sys.exc_info()[1]
        if error is not None and not isinstance(error, SystemExit):
            watcher.failed(error)
        original(thread)

    def future_failed(original: Any, future: Future[Any], error: BaseException | None) -> None:
        if error is not None and error is sys.exc_info()[1]:
            watcher.failed(error)
        original(future, error)

    def hook_for_each_thread(original: Any) -> Any:
        """Threads ask for this at birth, so it holds even if the script sets threading.excepthook."""
        return functools.partial(thread_died, original())

    for owner, name, listener in (
        (convert_frame, "_compile", compile_frame),
        (convert_frame, "exceeds_recompile_limit", check_limit),
        (Tracer, "trace", trace),
        (Future, "set_exception", future_failed),
        (threading, "_make_invoke_excepthook", hook_for_each_thread),
    ):
        setattr(owner, name, _through(listener, getattr(owner, name)))

    def read_before_raising(config: Any) -> bool:
        raising = bool(config.__getattr__("error_on_nested_fx_trace"))
        if sys._getframe(1).f_code.co_name == "compile_wrapper":
            watcher.saw_flag(raising)
        return raising

    # compile_wrapper reads this setting only once it has found the flag set.
    type(torch._dynamo.config).error_on_nested_fx_trace = property(read_before_raising)


def _through(listener: Any, original: Any) -> Any:
    through = lambda *args, **kwargs: listener(original, *args, **kwargs)  # noqa: E731
    torch._dynamo.eval_frame.skip_code(through.__code__)
    return functools.wraps(original)(through)
