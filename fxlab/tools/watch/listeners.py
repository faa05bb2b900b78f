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
from torch._guards import active_fake_mode
from torch._subclasses import FakeTensor
from torch.fx import Tracer

from ...guard.editing.errors import NotNeeded
from ...guard.patches import device_guard, stale_graphs
from ...results.environment import describe
from ...results.outcomes import summary
from ...results.stacks import stack_of
from . import checkpoints, patching, settings
from .call_sites import own_line, task
from .compile_holds import Holds
from .config import Config
from .generators import Generators, listen_without_pauses
from .installed_guard import is_patched
from .threads import name_of, other_threads
from .watcher import Watcher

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
    watcher.unattached = patching.unattached
    holds = Holds(watcher) if holding else None
    _listen_for_spans(watcher)
    _listen_for_errors(watcher)
    _listen_for_eager(watcher)
    _listen_for_stale_graphs(watcher)
    body = "_watch_turn('calls a compiled function')\n" * holding + HEAR_ERRORS
    patching.insert(
        *COMPILE_WRAPPER, body, _watch_passing=watcher.passing, _watch_turn=holds and holds.take_turn
    )
    if holds:
        Generators(watcher, holds)
    else:
        listen_without_pauses(watcher)
    checkpoints.listen(watcher, holding)
    settings.listen(watcher, holds)
    _listen_for_tasks()
    _listen_to_is_compiling(watcher)
    if holding:
        _listen_for_exported_calls(watcher)
        _get_past_device_guard(watcher)
    watcher.save()


def _listen_for_spans(watcher: Watcher) -> None:
    config = Config()
    if torch.__version__ >= "2.12":
        config.listen()

    def compile_frame(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.cuda.is_initialized() and not watcher.record.environment["gpus"]:
            watcher.record.environment = describe()
        name = f"{code.co_name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
        config.compare(watcher)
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

    patching.wrap(convert_frame, "_compile", compile_frame)
    patching.wrap(Tracer, "trace", trace)
    counting = "_watch_watcher.counts['compile_calls'] += 1\n..."
    patching.insert("torch._dynamo.eval_frame", "optimize", counting, _watch_watcher=watcher)


def _listen_for_errors(watcher: Watcher) -> None:
    def thread_died(original: Any, thread: threading.Thread) -> None:
        error = sys.exc_info()[1]
        if error is not None and not isinstance(error, SystemExit):
            watcher.failed(error, ends_thread=True)
        original(thread)

    def thread_born(make_hook: Any) -> Any:
        watcher.counts.update(threads=not watcher.spans.mine())
        return functools.partial(thread_died, make_hook())

    def future_failed(original: Any, future: Future[Any], error: BaseException | None) -> None:
        if error is not None and error is sys.exc_info()[1]:
            watcher.failed(error, ends_thread=False)
        original(future, error)

    def resetting() -> None:
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            if any(code.co_name == "compile_wrapper" for code in stack_of(thread)):
                return watcher.report("reset", "reset dynamo during a compiled call", other=thread.name)

    patching.wrap(Future, "set_exception", future_failed)
    in_a_pool = {"result = (False, e)": "_watch_failed(e, ends_thread=False)\n..."}
    patching.insert("multiprocessing.pool", "worker", in_a_pool, _watch_failed=watcher.failed)
    # Threads ask for this at birth, so it holds even if the script sets threading.excepthook.
    patching.wrap(threading, "_make_invoke_excepthook", thread_born)
    patching.insert("torch._dynamo", "reset", "_watch_reset()\n...", _watch_reset=resetting)
    for place in RAISERS:
        patching.insert(*place, HEAR_ERRORS, _watch_passing=watcher.passing)


def _listen_for_eager(watcher: Watcher) -> None:
    def check_limit(original: Any, *args: Any, **kwargs: Any) -> Any:
        exceeded, limit = answer = original(*args, **kwargs)
        function = (
            watcher.spans.mine()[-1].what.removeprefix("compile ") if watcher.spans.mine() else "a function"
        )
        if exceeded and function not in watcher.over_limit:
            watcher.over_limit.append(function)
            cause = str(sys._getframe(2).f_locals.get("recompile_reason")).partition("\n")[0][:200]
            mine = getattr(torch._dynamo.config, limit)
            what = f"found that {function} has hit {limit} ({mine}), so new inputs run in eager mode"
            watcher.report("eager", f"{what}. The last recompile: {cause}")
        return answer

    def read_before_raising(config: Any) -> bool:
        raising = bool(config.__getattr__("error_on_nested_fx_trace"))
        if (
            not raising
            and sys._getframe(1).f_code.co_name == "compile_wrapper"
            and not watcher.spans.is_tracing()
        ):
            watcher.report("eager", "ran a compiled function in eager mode", holder="trace")
        return raising

    patching.wrap(convert_frame, "exceeds_recompile_limit", check_limit)
    # compile_wrapper reads this setting only once it has found the flag set.
    type(torch._dynamo.config).error_on_nested_fx_trace = property(read_before_raising)


def _listen_for_stale_graphs(watcher: Watcher) -> None:
    def changed(name: str) -> None:
        # With no other thread the change is the compile's own doing. With the patch, dynamo traces again.
        if (watcher.counts["threads"] or other_threads()) and not is_patched("stale_graphs"):
            what = f"compiled a graph from {name}, which changed before the compile had ended"
            watcher.stop_at("stale-graph", what)

    stale_graphs.listeners.append(changed)
    patching.attach("the values that dynamo traces", lambda edits: edits.needs(stale_graphs.compare_values))


def _listen_for_tasks() -> None:
    def submit(original: Any, item: Any, *args: Any) -> None:
        original(item, *args)
        item.submitted_at = own_line()

    def run(original: Any, item: Any, *args: Any) -> None:
        task.submitted_at = getattr(item, "submitted_at", None)
        original(item, *args)

    patching.wrap(_WorkItem, "__init__", submit)
    patching.wrap(_WorkItem, "run", run)


def _listen_to_is_compiling(watcher: Watcher) -> None:
    asking = threading.local()

    def asked() -> None:
        # Dynamo and FX ask too, on their way to errors that are reported as such.
        caller = str(sys._getframe(2).f_globals.get("__name__"))
        if watcher.spans.mine() or vars(asking) or caller.startswith(("torch._dynamo", "torch.fx")):
            return
        asking.now = True
        try:
            if torch.compiler.is_compiling() and watcher.spans:
                watcher.report("is-compiling", "was told that it was compiling, and was not", holder="")
        finally:
            del asking.now

    body = "if _watch_watcher.spans: _watch_asked()\n..."
    patching.insert("torch.compiler", "is_compiling", body, _watch_watcher=watcher, _watch_asked=asked)


def _listen_for_exported_calls(watcher: Watcher) -> None:
    def called(module: torch.nn.Module) -> None:
        weights = [*module._parameters.values(), *module._buffers.values()]
        if any(isinstance(weight, FakeTensor) for weight in weights) and not active_fake_mode():
            what = "called a model that held the fake weights of another thread's export"
            watcher.report("export-call", what, holder="")

    asking = "if not _watch_in_dynamo() and _watch_watcher.spans and not _watch_watcher.spans.mine():"
    body = f"{asking} _watch_called(self)\n..."
    patching.insert(
        "torch.nn.modules.module", "Module._call_impl", body, _watch_watcher=watcher, _watch_called=called
    )


def _get_past_device_guard(watcher: Watcher) -> None:
    """This crash needs a machine with no GPU, and would hide whatever the job meets on one that has a GPU."""
    first: list[threading.Thread] = []

    def registering(original: Any) -> None:
        first[:] = first or [threading.current_thread()]
        if not (first[0].is_alive() or first[0] is threading.main_thread() or is_patched("device_guard")):
            what = "compiled after the first thread to compile had exited"
            watcher.report("device-guard", what, other=name_of(first[0]), hazards=["device-guard"])
        original()

    with contextlib.suppress(NotNeeded):  # not through install(), or the job would seem to have a guard
        patching.attach("the stand-in device", device_guard.apply)
        if torch.__version__ < "2.12":
            patching.wrap(torch._C, "_ensureCUDADeviceGuardSet", registering)
