"""For `fxlab check`: keep each compile and trace open until the other threads have had a turn."""

from __future__ import annotations

import _thread
import faulthandler
import os
import signal
import threading
import time
from collections import Counter
from types import CodeType
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._guards import active_fake_mode
from torch._subclasses import FakeTensor
from torch.fx import _symbolic_trace

from ...results.stacks import cpu_seconds, stack_of
from . import generators, spans, watcher
from .patching import COMPILE_WRAPPER, insert, wrap
from .threads import POLL_SECONDS, other_threads

HOLD_SECONDS = 3.0
GRACE_SECONDS = 0.2  # a turn is noted as a call begins, and that call needs time to go wrong
HOLDS_FOR_EACH_LINE = 8  # eager cond and flex attention trace again on every step
STALL_SECONDS, BUSY_CPU_SECONDS = 20, 1  # a compile has stalled if it computes so little in so long
FREEZE_SECONDS = 30
# The last is in copies of guard 0.4.
QUEUES = ("_dynamo/convert_frame.py", "services/turns.py", "turn_lock.py")
COMPILERS = ("/subprocess.py", "/triton/", "_inductor/async_compile.py", "_inductor/codecache.py")

_turns: Counter[int] = Counter()  # by the id of a thread
_traces: Counter[object] = Counter()  # by line


def listen() -> None:
    # By this point a trace has set the flag and patched nn.Module. Not every compile traces.
    wrap(_symbolic_trace, "_patch_wrapped_functions", _then_hold)
    wrap(OutputGraph, "call_user_compiler", _then_hold)
    insert(*COMPILE_WRAPPER, "_watch_turn('calls a compiled function')\n...", _watch_turn=take_turn)
    # The guard makes a call wait for an export between these two, so only the second may look at weights.
    insert(
        "torch.nn.modules.module",
        "Module._wrapped_call_impl",
        "if not _watch_in_dynamo(): _watch_turn('calls a module')\n...",
        _watch_in_dynamo=torch.compiler.is_dynamo_compiling,
        _watch_turn=take_turn,
    )
    calling = "if not _watch_in_dynamo(): _watch_called(self)\n..."
    insert("torch.nn.modules.module", "Module._call_impl", calling, _watch_called=_module_called)
    _start_watchdog()
    os.register_at_fork(after_in_child=lambda: _start_watchdog(forked=True))


def take_turn(what: str, thread: threading.Thread | None = None) -> None:
    """Note that this `thread`, or else the current one, did `what` beside any compile or trace."""
    if spans.by_thread:
        thread = thread or threading.current_thread()
        _turns[id(thread)] += 1
        _note_beside(what, thread)


def _note_beside(what: str, thread: threading.Thread) -> None:
    for span in spans.outermost():
        if span.thread is not thread and thread not in span.beside:
            span.beside.add(thread)
            watcher.note(what, thread=thread)


def _module_called(module: torch.nn.Module) -> None:
    if spans.by_thread and not spans.mine() and not active_fake_mode():
        weights = [*module._parameters.values(), *module._buffers.values()]
        if any(isinstance(weight, FakeTensor) for weight in weights):
            what = "called a model that held the fake weights of another thread's export"
            watcher.report("export-call", what, holder="")


def _then_hold(original: Any, *args: Any, **kwargs: Any) -> Any:
    made = original(*args, **kwargs)
    for span in spans.mine()[:1]:
        if not span.held and other_threads():
            span.held = True
            _traces[span.line] += span.kind == "trace"
            if _traces[span.line] <= HOLDS_FOR_EACH_LINE:
                generators.around_hold(span, _wait_for_turns)
    return made


def _wait_for_turns() -> None:
    end, before = time.monotonic() + HOLD_SECONDS, _turns.copy()
    cpu = {thread: cpu_seconds(thread) for thread in threading.enumerate()}
    while time.monotonic() < end:
        time.sleep(POLL_SECONDS)
        for thread in other_threads():
            stack = stack_of(thread)
            if any(code.co_filename.endswith(QUEUES) for code in stack):
                take_turn("waits to compile or trace", thread)
            elif cpu.get(thread) != cpu_seconds(thread) and any(map(_names_torch, stack)):
                _note_beside("uses torch", thread)
        if all(_turns[id(thread)] > before[id(thread)] for thread in other_threads(working=True)):
            end = min(end, time.monotonic() + GRACE_SECONDS)


def _start_watchdog(forked: bool = False) -> None:
    """Whatever it writes in this file is a hang. Its thread is one that the job cannot list."""
    stacks = os.open(f"{watcher.record.path}.stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(signal.SIGURG, stacks)

    def watch() -> None:
        still: dict[spans.Span, tuple[float, float]] = {}  # since when, and its thread's CPU time then
        while not still or any(time.monotonic() - since < STALL_SECONDS for since, _ in still.values()):
            if not forked:  # a fork inherits this timer without its thread, and would wait for that
                faulthandler.dump_traceback_later(FREEZE_SECONDS, file=stacks)  # needs no GIL
            time.sleep(1)
            earlier, still = still, {}
            for span in spans.outermost():
                cpu = cpu_seconds(span.thread) or 0.0
                files = " ".join(code.co_filename for code in stack_of(span.thread))
                _, cpu_then = still[span] = earlier.get(span, (time.monotonic(), cpu))
                if cpu - cpu_then > BUSY_CPU_SECONDS or any(compiler in files for compiler in COMPILERS):
                    still[span] = time.monotonic(), cpu
        faulthandler.dump_traceback(stacks)

    _thread.start_new_thread(watch, ())


def _names_torch(code: CodeType) -> bool:
    return code.co_name != "<module>" and "torch" in code.co_names
