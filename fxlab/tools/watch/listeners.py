"""Attach the watcher's detectors to torch. A warm call runs none of this, unless compiles are being held."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from concurrent.futures import Future
from concurrent.futures.thread import _WorkItem
from typing import Any

import torch
from torch._dynamo import convert_frame, exc
from torch.fx import Tracer

from ...guard.editing.errors import NotNeeded
from ...guard.patches import device_guard, stale_graphs
from ...results.environment import describe
from ...results.outcomes import summary
from ...results.stacks import stack_of
from . import checkpoints, compile_holds, config, generators, settings, spans, watcher
from .call_sites import own_line, task
from .installed_guard import is_patched
from .patching import COMPILE_WRAPPER, attach, insert, wrap
from .record import counts, environment
from .threads import name_of, other_threads

# Known races are raised in or below these, if not in a compile or a trace.
RAISERS = (
    COMPILE_WRAPPER,
    ("torch.fx._symbolic_trace", "Tracer.path_of_module"),
    ("torch.fx.traceback", "annotate"),
    ("torch.utils._config_module", "ConfigModule.patch.<locals>.__enter__"),
    ("torch._export.serde.serialize", "GraphModuleDeserializer.deserialize"),
    ("triton.runtime.autotuner", "Autotuner.run"),
)
HEAR_ERRORS = "try: ...\nexcept Exception as _watch_error:\n _watch_passing(_watch_error)\n raise"

_asking = threading.local()  # has an attribute while the watcher itself calls is_compiling()
_first_thread = functools.cache(threading.current_thread)  # gives the thread that first called it


@functools.cache  # a job may run `fxlab exec` in its own process
def listen() -> None:
    environment.update(describe(ask_cuda=False))

    wrap(convert_frame, "_compile", _compile)
    wrap(Tracer, "trace", _trace)
    insert(
        "torch._dynamo.eval_frame",
        "optimize",
        "_watch_counts['compile_calls'] += 1\n...",
        _watch_counts=counts,
    )
    if torch.__version__ >= "2.12":
        setting = "...\n_watch_config(self, name, value)"
        insert("torch.utils._config_module", "ConfigModule.__setattr__", setting, _watch_config=config.heard)

    for place in RAISERS:
        insert(*place, HEAR_ERRORS, _watch_passing=watcher.passing)
    # Threads ask for this at birth, so it holds even if the script sets threading.excepthook.
    wrap(threading, "_make_invoke_excepthook", _thread_born)
    wrap(Future, "set_exception", _future_failed)
    in_a_pool = "_watch_failed(e, ends_thread=False)\n..."
    insert(
        "multiprocessing.pool", "worker", in_a_pool, at="result = (False, e)", _watch_failed=watcher.failed
    )
    wrap(_WorkItem, "__init__", _submit_task)
    wrap(_WorkItem, "run", _run_task)

    wrap(convert_frame, "exceeds_recompile_limit", _check_limit)
    # compile_wrapper reads this setting only once it has found the flag set.
    type(torch._dynamo.config).error_on_nested_fx_trace = property(_read_before_raising)
    insert("torch._dynamo", "reset", "_watch_reset()\n...", _watch_reset=_resetting)
    asking = "if _watch_spans: _watch_asked()\n..."
    insert(
        "torch.compiler",
        "is_compiling",
        asking,
        _watch_spans=spans.by_thread,
        _watch_asked=_asked_if_compiling,
    )
    stale_graphs.listeners.append(_value_changed)
    attach("the values that dynamo traces", lambda edits: edits.needs(stale_graphs.compare_values))
    checkpoints.listen()
    settings.listen()

    if watcher.IS_CHECK:
        compile_holds.listen()
        generators.listen()
        _get_past_device_guard()
    else:
        generators.listen_without_pauses()


def _compile(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.cuda.is_initialized() and not environment["gpus"]:
        environment.update(describe())
    name = f"{code.co_name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
    config.compare()
    try:
        with watcher.in_span("compile", name):
            return original(code, *args, **kwargs)
    except Exception as error:
        if torch._dynamo.config.suppress_errors and not isinstance(error, exc.Unsupported):
            cause = summary(getattr(error, "inner_exception", error))
            watcher.report("eager", f"ran {name} in eager mode: suppress_errors hid {cause}", holder="")
        raise


def _trace(original: Any, tracer: Any, root: Any, *args: Any, **kwargs: Any) -> Any:
    with watcher.in_span("trace", getattr(root, "__name__", type(root).__name__)):
        return original(tracer, root, *args, **kwargs)


def _thread_born(make_hook: Any) -> Any:
    counts.update(threads=not spans.mine())
    return functools.partial(_thread_died, make_hook())


def _thread_died(original: Any, thread: threading.Thread) -> None:
    error = sys.exception()
    if error is not None and not isinstance(error, SystemExit):
        watcher.failed(error, ends_thread=True)
    original(thread)


def _future_failed(original: Any, future: Future[Any], error: BaseException | None) -> None:
    if error is not None and error is sys.exception():
        watcher.failed(error, ends_thread=False)
    original(future, error)


def _submit_task(original: Any, item: Any, *args: Any) -> None:
    original(item, *args)
    item.submitted_at = own_line()


def _run_task(original: Any, item: Any, *args: Any) -> None:
    task.submitted_at = getattr(item, "submitted_at", None)
    original(item, *args)


def _check_limit(original: Any, *args: Any, **kwargs: Any) -> Any:
    exceeded, limit = answer = original(*args, **kwargs)
    function = spans.mine()[-1].what.removeprefix("compile ") if spans.mine() else "a function"
    if exceeded and function not in watcher.record.over_limit:
        watcher.record.over_limit.append(function)
        cause = str(sys._getframe(2).f_locals.get("recompile_reason")).partition("\n")[0][:200]
        watcher.report(
            "eager",
            f"found that {function} has hit {limit} ({getattr(torch._dynamo.config, limit)}), "
            f"so new inputs run in eager mode. The last recompile: {cause}",
        )
    return answer


def _read_before_raising(dynamos_config: Any) -> Any:
    raising = dynamos_config.__getattr__("error_on_nested_fx_trace")
    if not raising and sys._getframe(1).f_code.co_name == "compile_wrapper" and not spans.is_tracing():
        watcher.report("eager", "ran a compiled function in eager mode", holder="trace")
    return raising


def _resetting() -> None:
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        if any(code.co_name == "compile_wrapper" for code in stack_of(thread)):
            return watcher.report("reset", "reset dynamo during a compiled call", other=thread.name)


def _asked_if_compiling() -> None:
    # Dynamo and FX ask too, on their way to errors that are reported as such.
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    if spans.mine() or vars(_asking) or caller.startswith(("torch._dynamo", "torch.fx")):
        return
    _asking.now = True
    try:
        if torch.compiler.is_compiling() and spans.by_thread:
            watcher.report("is-compiling", "was told that it was compiling, and was not", holder="")
    finally:
        del _asking.now


def _value_changed(name: str) -> None:
    # With no other thread the change is the compile's own doing. With the patch, dynamo traces again.
    if (counts["threads"] or other_threads()) and not is_patched("stale_graphs"):
        what = f"compiled a graph from {name}, which changed before the compile had ended"
        watcher.stop_at("stale-graph", what, own_line())


def _get_past_device_guard() -> None:
    """This crash needs a machine with no GPU, and would hide whatever the job meets on one that has a GPU."""
    with contextlib.suppress(NotNeeded):  # not through install(), or the job would seem to have a guard
        attach("the stand-in device", device_guard.apply)
        if torch.__version__ < "2.12":
            wrap(torch._C, "_ensureCUDADeviceGuardSet", _registering_device)


def _registering_device(original: Any) -> None:
    first = _first_thread()
    if not (first.is_alive() or first is threading.main_thread() or is_patched("device_guard")):
        what = "compiled after the first thread to compile had exited"
        watcher.report("device-guard", what, other=name_of(first), hazards=["device-guard"])
    original()
