"""For `fxlab check`: keep each compile and trace open until the other threads have had a turn."""

from __future__ import annotations

import _thread
import faulthandler
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch.fx import _symbolic_trace

from ...results.stacks import cpu_seconds, stack_of
from . import patching
from .spans import Span
from .threads import other_threads
from .watcher import Watcher

HOLD_SECONDS = 3.0
POLL_SECONDS = 0.0001  # often enough to catch a thread in one short tensor operation
GRACE_SECONDS = 0.2  # a turn is noted as a call begins, and that call needs time to go wrong
HOLDS_FOR_EACH_LINE = 8  # eager cond and flex attention trace again on every step
STALL_SECONDS, FREEZE_SECONDS, BUSY_SHARE = 20, 30, 0.05
QUEUES = (
    "_dynamo/convert_frame.py",
    "services/turns.py",
    "turn_lock.py",
)  # the last is in copies of guard 0.4
COMPILERS = ("/subprocess.py", "/triton/", "_inductor/async_compile.py", "_inductor/codecache.py")


class Holds:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.around: Callable[[Span, Callable[[], None]], None] = lambda _, wait: wait()
        self._turns: Counter[int] = Counter()
        self._traces: Counter[object] = Counter()
        # By this point a trace has set the flag and patched nn.Module. Not every compile traces.
        patching.wrap(_symbolic_trace, "_patch_wrapped_functions", self._then_hold)
        patching.wrap(OutputGraph, "call_user_compiler", self._then_hold)
        turn = "if not _watch_in_dynamo(): _watch_turn('calls a module')\n..."
        named = {"_watch_turn": self.take_turn, "_watch_in_dynamo": torch.compiler.is_dynamo_compiling}
        patching.insert("torch.nn.modules.module", "Module._wrapped_call_impl", turn, **named)
        self._start_watchdog()
        os.register_at_fork(after_in_child=lambda: self._start_watchdog(forked=True))

    def take_turn(self, what: str, thread: threading.Thread | None = None) -> None:
        if not self.watcher.spans:
            return
        thread = thread or threading.current_thread()
        self._turns[id(thread)] += 1
        self._note_beside(what, thread)

    def _note_beside(self, what: str, thread: threading.Thread) -> None:
        for span in self.watcher.spans.outermost():
            if span.thread is not thread and thread not in span.beside:
                span.beside.add(thread)
                self.watcher.note(what, thread=thread)

    def _then_hold(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        for span in self.watcher.spans.mine()[:1]:
            if not span.held and other_threads():
                span.held = True
                self._traces[span.line] += span.what.startswith("trace")
                if self._traces[span.line] <= HOLDS_FOR_EACH_LINE:
                    self.around(span, self._wait_for_turns)
        return made

    def _wait_for_turns(self) -> None:
        end, before = time.monotonic() + HOLD_SECONDS, self._turns.copy()
        cpu = {thread: cpu_seconds(thread) for thread in threading.enumerate()}
        while time.monotonic() + POLL_SECONDS < end:
            time.sleep(POLL_SECONDS)
            owed = False
            for thread in other_threads():
                stack = stack_of(thread)
                if any(code.co_filename.endswith(QUEUES) for code in stack):
                    self.take_turn("waits to compile or trace", thread)
                elif cpu.get(thread) != cpu_seconds(thread) and any(map(_names_torch, stack)):
                    self._note_beside("uses torch", thread)
                is_joining = any(code.co_qualname == "Thread.join" for code in stack[:2])
                owed |= self._turns[id(thread)] == before[id(thread)] and not is_joining
            if not owed:
                end = min(end, time.monotonic() + GRACE_SECONDS)

    def _start_watchdog(self, forked: bool = False) -> None:
        """Whatever it writes in this file is a hang. Its thread is one that the job cannot list."""
        stacks = os.open(f"{self.watcher.record.path}.stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(signal.SIGURG, stacks)

        def watch() -> None:
            still: dict[Span, tuple[float, float]] = {}
            while True:
                if not forked:  # a fork inherits this timer without its thread, and would wait for that
                    faulthandler.dump_traceback_later(FREEZE_SECONDS, file=stacks)  # needs no GIL
                time.sleep(1)
                now, earlier, still = time.monotonic(), still, {}
                for span in self.watcher.spans.outermost():
                    cpu = cpu_seconds(span.thread) or 0.0
                    since, cpu_then = earlier.get(span, (now, cpu))
                    files = " ".join(code.co_filename for code in stack_of(span.thread))
                    busy = cpu - cpu_then > BUSY_SHARE * STALL_SECONDS or any(c in files for c in COMPILERS)
                    still[span] = (now, cpu) if busy else (since, cpu_then)
                if still and all(now - since > STALL_SECONDS for since, _ in still.values()):
                    return faulthandler.dump_traceback(stacks)

        _thread.start_new_thread(watch, ())


def _names_torch(code: CodeType) -> bool:
    return code.co_name != "<module>" and "torch" in code.co_names
