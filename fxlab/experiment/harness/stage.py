"""What a hazard is written with: a holder, a bystander, a gate between them, and checks."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.backends.registry import lookup_backend

from ...remedies import Remedy
from ...results import timeline
from ...results.environment import gpu_count
from ...results.outcomes import Outcome, Wrong, summary
from . import gates
from .crew import daemon, run_to_the_end, span

Action = Callable[[], object]


class Stage:
    def __init__(
        self, remedy: Remedy, patience: float, one_thread: bool = False, device: str = "cpu"
    ) -> None:
        self.remedy, self.patience, self.one_thread = remedy, patience, one_thread
        self.note = timeline.current.note
        self.failures: dict[str, str] = {}  # for each outcome, the detail of its first failure
        self.device = "cpu" if device == "cpu" else "cuda:0"
        # The main thread warms things up for the bystander, so it is the holder that moves to another GPU.
        self._holders_device = "cuda:1" if device != "cpu" and gpu_count() > 1 else self.device
        self.devices: dict[str, str] = {}  # by thread
        self.covers = ""  # said by a hazard that has to use a stand-in for part of its subject
        self.waited = False
        self._ran = threading.local()
        self._bystanders: list[threading.Thread] = []
        self._gate_is_ahead = False  # from the start of an overlap until the holder parks
        self._bystander_may_start, self._holder_may_go, self._holder_done = (
            threading.Event() for _ in range(3)
        )

    def ones(self, *shape: int, shared: bool = False) -> torch.Tensor:
        """An input on this thread's device, or on the shared one if two threads need the same graph."""
        thread = threading.current_thread().name
        device = self.devices[thread] = (
            self._holders_device if thread == "holder" and not shared else self.device
        )
        return torch.ones(shape, dtype=torch.float32, device=device, requires_grad=True)

    def compile(self, function: Any, parks: bool = False, **options: Any) -> Any:
        """torch.compile under the remedy. If it `parks`, the holder's gate is in the backend.

        aot_eager traces as Inductor does, and needs no C++ compiler.
        """

        def backend(graph: Any, inputs: Any) -> Any:
            if parks:
                self.park("in the backend")
            compiled = lookup_backend("aot_eager")(graph, inputs)

            def run(*args: Any) -> Any:
                self._ran.compiled = True
                return compiled(*args)

            return run

        fast = self.remedy.wrap(torch.compile(function, backend=backend, **options), function)
        self.remedy.reach("after-wrap")
        return fast

    def observe(self, fast: Any, x: Any) -> tuple[Any, bool]:
        """The result of a call, and whether compiled code really ran."""
        self._ran.compiled = False
        return fast(x), self._ran.compiled

    def runs_compiled(self, fast: Any, x: Any, expected: Any) -> bool:
        got, compiled = self.observe(fast, x)
        return compiled and torch.allclose(got, expected)

    def call(self, what: str, fast: Any, plain: Any, x: Any) -> None:
        """Call a compiled function on the timeline, and check it."""
        with span(what):
            got, compiled = self.observe(fast, x)
            # On CUDA this runs on autograd's device thread.
            gradient = torch.autograd.grad(got.sum(), x)[0] if x.requires_grad else None
        if gradient is not None:
            expected = torch.autograd.grad(plain(x).sum(), x)[0]
            self.require(torch.allclose(gradient, expected), f"{what} gave a wrong gradient")
        self.require(torch.allclose(got, plain(x)), f"{what} returned a wrong value")
        if not compiled:
            self.failures.setdefault("uncompiled", f"{what} gave the right value, but ran in eager mode")

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise Wrong(otherwise)

    def park(self, where: str) -> None:
        """The gate. The holder stays here until the bystander is through, or has to wait for it.

        Only the first call in an overlap counts, so a gate may lie in code that also runs before and after.
        """
        if not self._gate_is_ahead:
            return
        self._gate_is_ahead = False
        with span(f"paused {where}"):
            self._bystander_may_start.set()
            if self.one_thread:
                return
            why = gates.hold(self._holder_may_go.is_set, self._bystanders, self.patience)
            if why == "waiting":
                self.waited = True
                self.note("waits on a lock", thread="bystander")
            elif why == "slow":
                self.failures.setdefault("invalid", "the bystander neither finished nor waited on a lock")

    def park_in_next_trace(self) -> None:
        gates.in_next_trace(lambda: self.park("in Tracer.trace"))

    def outlast_holder(self, until: threading.Event | None = None) -> None:
        """The bystander's gate: let the holder go, and stay here until it has finished, or says so."""
        self.note("pauses until the holder has finished")
        self._holder_may_go.set()
        if not (until or self._holder_done).wait(self.patience):
            self.failures.setdefault("invalid", "the holder did not finish while the bystander stayed")

    def overlap(self, holder: Action, bystander: Action) -> None:
        """Run the bystander while the holder is parked. The one-thread control runs it afterwards."""

        def hold() -> None:
            self.act(holder)
            self._holder_done.set()
            self._bystander_may_start.set()

        def stand_by() -> None:
            if self._bystander_may_start.wait(2 * self.patience) and not self._gate_is_ahead:
                self.act(bystander)
            self._holder_may_go.set()

        self._gate_is_ahead = True
        if self.one_thread:
            hold()
            stand_by()
        else:
            self._bystanders = [daemon("bystander", stand_by)]
            run_to_the_end(*self._bystanders, daemon("holder", hold))
        if self._gate_is_ahead:
            self.failures.setdefault("invalid", "the holder never reached its gate")

    def alone(self, name: str, action: Action) -> None:
        """Run one thread to its end."""
        if self.one_thread:
            self.act(action)
        else:
            run_to_the_end(daemon(name, self.act, action))

    def act(self, action: Action) -> None:
        """Run `action` on this thread, under the remedy, and record how it fails, if it does."""
        try:
            self.remedy.enter_thread()
            action()
        except Outcome as error:
            self.failures.setdefault(error.outcome, str(error))
            cause = error.__cause__ and {"traceback": "".join(traceback.format_exception(error.__cause__))}
            self.note(str(error), "error", **cause or {})
        except BaseException as error:
            self.failures.setdefault("crash", f"{threading.current_thread().name}: {summary(error)}")
            self.note(summary(error), "error", traceback=traceback.format_exc())

    def outcome(self) -> dict[str, Any]:
        """The gravest thing that happened. A run that proves nothing is never `ok`."""
        facts: dict[str, Any] = {"waited": self.waited, "devices": self.devices}
        detail = "the bystander waited for the holder" if self.waited else "every check passed"
        if self.covers:
            facts["covers"] = self.covers
            detail += f" ({self.covers})"
        for outcome in ("unavailable", "crash", "invalid", "wrong", "uncompiled"):
            if outcome in self.failures:
                return {"outcome": outcome, "detail": self.failures[outcome], **facts}
        return {"outcome": "ok", "detail": detail, **facts}
