"""Where the watcher listens. A warm call runs none of this, unless compiles are being held."""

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

from ...guard import device_guard
from ...guard.edits import Edits, NotNeeded
from ...guard.rewriting import BODY
from ...results.environment import describe
from ...results.outcomes import summary
from ...results.stacks import stack_of
from . import checkpoints, hooks, settings
from .generators import Generators
from .holds import Holds
from .installed_guard import installed_guard
from .watcher import Watcher, own_line, task

COMPILE_WRAPPER = "torch._dynamo.eval_frame", "_TorchDynamoContext.__call__.<locals>.compile_wrapper"
# Known races are raised in or below these, if not in a compile or a trace.
RAISERS = (
    ("torch.fx._symbolic_trace", "Tracer.path_of_module"),
    ("torch.fx.traceback", "annotate"),
    ("torch.utils._config_module", "ConfigModule.patch.<locals>.__enter__"),
    ("torch._export.serde.serialize", "GraphModuleDeserializer.deserialize"),
    ("triton.runtime.autotuner", "Autotuner.run"),
)
HEAR_ERRORS = "try: ...\nexcept Exception as _watch_error:\n _watch_passing(_watch_error)\n raise"


def attach(watcher: Watcher, holding: bool) -> None:
    watcher.record.environment = describe(ask_cuda=False)
    holds = Holds(watcher) if holding else None
    _listen_for_spans(watcher)
    _listen_for_errors(watcher)
    _listen_for_eager(watcher)
    body = "_watch_turn('calls a compiled function')\n" * holding + HEAR_ERRORS
    hooks.insert(
        *COMPILE_WRAPPER, {BODY: body}, _watch_passing=watcher.passing, _watch_turn=holds and holds.take_turn
    )
    Generators(watcher, holds)
    checkpoints.listen(watcher, compares_all=holding)
    settings.listen(watcher, holds)
    _listen_for_tasks()
    _listen_to_is_compiling(watcher)
    if holding:
        _get_past_device_guard(watcher)
    watcher.save()


def _listen_for_spans(watcher: Watcher) -> None:
    def compile_frame(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.cuda.is_initialized() and not watcher.record.environment["gpus"]:
            watcher.record.environment = describe()
        name = f"{code.co_name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
        try:
            with watcher.span("compile", name):
                return original(code, *args, **kwargs)
        except Exception as error:
            if torch._dynamo.config.suppress_errors and not isinstance(error, exc.Unsupported):
                cause = summary(getattr(error, "inner_exception", error))
                watcher.report("eager", f"ran {name} in eager mode: suppress_errors hid {cause}", holder="")
            raise

    def trace(original: Any, tracer: Any, root: Any, *args: Any, **kwargs: Any) -> Any:
        with watcher.span("trace", getattr(root, "__name__", type(root).__name__)):
            return original(tracer, root, *args, **kwargs)

    hooks.wrap(convert_frame, "_compile", compile_frame)
    hooks.wrap(Tracer, "trace", trace)
    counting = {BODY: "_watch_watcher.counts['compile_calls'] += 1\n..."}
    hooks.insert("torch._dynamo.eval_frame", "optimize", counting, _watch_watcher=watcher)


def _listen_for_errors(watcher: Watcher) -> None:
    def thread_died(original: Any, thread: threading.Thread) -> None:
        error = sys.exc_info()[1]
        if error is not None and not isinstance(error, SystemExit):
            watcher.failed(error, ends_thread=True)
        original(thread)

    def thread_born(make_hook: Any) -> Any:
        watcher.counts.update(threads=not watcher.mine())
        return functools.partial(thread_died, make_hook())

    def future_failed(original: Any, future: Future[Any], error: BaseException | None) -> None:
        if error is not None and error is sys.exc_info()[1]:
            watcher.failed(error, ends_thread=False)
        original(future, error)

    def resetting() -> None:
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            if any(code.co_name == "compile_wrapper" for code in stack_of(thread)):
                return watcher.report("reset", "reset dynamo during a compiled call", other=thread.name)

    hooks.wrap(Future, "set_exception", future_failed)
    in_a_pool = {"result = (False, e)": "_watch_failed(e, ends_thread=False)\n..."}
    hooks.insert("multiprocessing.pool", "worker", in_a_pool, _watch_failed=watcher.failed)
    # Threads ask for this at birth, so it holds even if the script sets threading.excepthook.
    hooks.wrap(threading, "_make_invoke_excepthook", thread_born)
    hooks.insert("torch._dynamo", "reset", {BODY: "_watch_reset()\n..."}, _watch_reset=resetting)
    for place in RAISERS:
        hooks.insert(*place, {BODY: HEAR_ERRORS}, _watch_passing=watcher.passing)


def _listen_for_eager(watcher: Watcher) -> None:
    main_threads_limits: dict[str, object] = {}  # from torch 2.12 no other thread can read its config

    def config_set(name: str, value: object) -> None:
        if name.endswith("_limit") and threading.current_thread() is threading.main_thread():
            main_threads_limits[name.replace("cache_size", "recompile")] = value  # the older name

    def check_limit(original: Any, *args: Any, **kwargs: Any) -> Any:
        exceeded, limit = answer = original(*args, **kwargs)
        function = watcher.mine()[-1].what.removeprefix("compile ") if watcher.mine() else "a function"
        if exceeded and function not in watcher.over_limit:
            watcher.over_limit.append(function)
            cause = str(sys._getframe(2).f_locals.get("recompile_reason")).partition("\n")[0][:200]
            mine = getattr(torch._dynamo.config, limit)
            what = f"found that {function} has hit {limit} ({mine}), so new inputs run in eager mode"
            if is_unseen := main_threads_limits.get(limit, mine) != mine:
                what += f". The main thread set {main_threads_limits[limit]}, which this thread does not see"
            watcher.report("eager", f"{what}. The last recompile: {cause}", config_differs=is_unseen)
        return answer

    def read_before_raising(config: Any) -> bool:
        raising = bool(config.__getattr__("error_on_nested_fx_trace"))
        if not raising and sys._getframe(1).f_code.co_name == "compile_wrapper" and not watcher.is_tracing():
            watcher.report("eager", "ran a compiled function in eager mode", holder="trace")
        return raising

    setter = "torch.utils._config_module", "ConfigModule.__setattr__"
    hooks.insert(*setter, {BODY: "_watch_config_set(name, value)\n..."}, _watch_config_set=config_set)
    hooks.wrap(convert_frame, "exceeds_recompile_limit", check_limit)
    # compile_wrapper reads this setting only once it has found the flag set.
    type(torch._dynamo.config).error_on_nested_fx_trace = property(read_before_raising)


def _listen_for_tasks() -> None:
    def submit(original: Any, item: Any, *args: Any) -> None:
        original(item, *args)
        item.submitted_at = own_line()

    def run(original: Any, item: Any, *args: Any) -> None:
        task.submitted_at = getattr(item, "submitted_at", None)
        original(item, *args)

    hooks.wrap(_WorkItem, "__init__", submit)
    hooks.wrap(_WorkItem, "run", run)


def _listen_to_is_compiling(watcher: Watcher) -> None:
    asking = threading.local()

    def asked() -> None:
        # Dynamo and FX ask too, on their way to errors that are reported as such.
        caller = str(sys._getframe(2).f_globals.get("__name__"))
        if watcher.mine() or vars(asking) or caller.startswith(("torch._dynamo", "torch.fx")):
            return
        asking.now = True
        try:
            if torch.compiler.is_compiling() and watcher.spans:
                watcher.report("is-compiling", "was told that it was compiling, and was not", holder="")
        finally:
            del asking.now

    body = {BODY: "if _watch_watcher.spans: _watch_asked()\n..."}
    hooks.insert("torch.compiler", "is_compiling", body, _watch_watcher=watcher, _watch_asked=asked)


def _get_past_device_guard(watcher: Watcher) -> None:
    """This crash needs a machine with no GPU, and would hide whatever the job meets on one that has a GPU."""
    first: list[threading.Thread] = []

    def registering(original: Any) -> None:
        first[:] = first or [threading.current_thread()]
        is_patched = "device_guard" in installed_guard().get("patches", ())
        if not (first[0].is_alive() or first[0] is threading.main_thread() or is_patched):
            what = "compiled after the first thread to compile had exited"
            watcher.report("device-guard", what, other=watcher.name_of(first[0]), hazards=["device-guard"])
        original()

    with contextlib.suppress(NotNeeded):
        device_guard.apply(Edits())  # not install(), or the job would seem to have a guard
        if torch.__version__ < "2.12":
            hooks.wrap(torch._C, "_ensureCUDADeviceGuardSet", registering)
