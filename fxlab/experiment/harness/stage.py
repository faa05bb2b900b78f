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
from ...results.outcomes import Invalid, Outcome, Uncompiled, Wrong, summary
from . import gates
from .crew import daemon, run_to_the_end

Action = Callable[[], object]


class Stage:
    def __init__(
        self, remedy: Remedy, patience: float, one_thread: bool = False, device: str = "cpu"
    ) -> None:
        self.remedy, self.patience, self.one_thread = remedy, patience, one_thread
        self.note = timeline.current.note
        self.failures: list[tuple[str, BaseException]] = []
        self.tracebacks: dict[str, str] = {}  # for studies, which carry on past an error
        self.device = "cpu" if device == "cpu" else "cuda:0"
        # The main thread warms things up for the bystander, so it is the holder that moves to another GPU.
        self._holders_device = "cuda:1" if device != "cpu" and gpu_count() > 1 else self.device
        self.devices: dict[str, str] = {}  # by thread
        self.covers = ""  # said by a hazard that has to use a stand-in for part of its subject
        self.waited = False
        self.graphs = 0
        self._ran = threading.local()
        self._bystanders: list[threading.Thread] = []
        self._reached = False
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

    def compile(self, function: Any, in_backend: Action = lambda: None, **options: Any) -> Any:
        """torch.compile under the remedy. aot_eager traces as Inductor does, and needs no C++ compiler."""

        def backend(graph: Any, inputs: Any) -> Any:
            self.graphs += 1
            in_backend()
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
        self.note(what, "begin")
        got, compiled = self.observe(fast, x)
        # On CUDA this runs on autograd's device thread.
        gradient = torch.autograd.grad(got.sum(), x)[0] if x.requires_grad else None
        self.note(what, "end")
        if gradient is not None:
            expected = torch.autograd.grad(plain(x).sum(), x)[0]
            self.require(torch.allclose(gradient, expected), f"{what} gave a wrong gradient")
        self.require(torch.allclose(got, plain(x)), f"{what} returned a wrong value")
        if not compiled:
            self.failures.append(("", Uncompiled(f"{what} gave the right value, but ran in eager mode")))

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise Wrong(otherwise)

    def park(self, where: str) -> None:
        """The gate. The holder stays here until the bystander is through, or has to wait for it."""
        self._reached = True
        self.note(f"paused {where}", "begin")
        self._bystander_may_start.set()
        if not self.one_thread:
            why = gates.hold(self._holder_may_go.is_set, self._bystanders, self.patience)
            if why == "waiting":
                self.waited = True
                self.note("waits on a lock", thread=self._bystanders[0].name)
            elif why == "slow":
                self.failures.append(("", Invalid("the bystander neither finished nor waited on a lock")))
        self.note(f"paused {where}", "end")

    def park_in_next_trace(self) -> None:
        gates.in_next_trace(lambda: self.park("in Tracer.trace"))

    def outlast_holder(self, until: threading.Event | None = None) -> None:
        """The bystander's gate: let the holder go, and stay here until it has finished, or says so."""
        self.note("pauses until the holder has finished")
        self._holder_may_go.set()
        if not (until or self._holder_done).wait(self.patience):
            self.failures.append(("", Invalid("the holder did not finish while the bystander stayed")))

    def overlap(self, holder: Action, bystander: Action) -> None:
        """Run the bystander while the holder is parked. The one-thread control runs it afterwards."""

        def hold() -> None:
            self._act(holder)
            self._holder_done.set()
            self._bystander_may_start.set()

        def stand_by() -> None:
            if self._bystander_may_start.wait(2 * self.patience) and self._reached:
                self._act(bystander)
            self._holder_may_go.set()

        if self.one_thread:
            hold()
            stand_by()
        else:
            self._bystanders = [daemon("bystander", stand_by)]
            run_to_the_end(*self._bystanders, daemon("holder", hold))
        if not self._reached:
            self.failures.append(("", Invalid("the holder never reached its gate")))

    def alone(self, name: str, action: Action) -> None:
        """Run one thread to its end."""
        if self.one_thread:
            self._act(action)
        else:
            run_to_the_end(daemon(name, self._act, action))

    def _act(self, action: Action) -> None:
        try:
            self.remedy.enter_thread()
            action()
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        self.failures.append((threading.current_thread().name, error))
        if isinstance(error, Outcome):
            cause = error.__cause__ and {"traceback": "".join(traceback.format_exception(error.__cause__))}
            self.note(str(error), "error", **cause or {})
        else:
            self.note(summary(error), "error", traceback=traceback.format_exc())

    def outcome(self) -> dict[str, Any]:
        """The gravest thing that happened. A run that proves nothing is never `ok`."""
        found = {
            getattr(error, "outcome", "crash"): str(error)
            if isinstance(error, Outcome)
            else f"{who}: {summary(error)}"
            for who, error in reversed(self.failures)
        }
        facts = {
            "waited": self.waited,
            "devices": self.devices,
            **({"covers": self.covers} if self.covers else {}),
        }
        for outcome in ("unavailable", "crash", "invalid", "wrong", "uncompiled"):
            if outcome in found:
                return {"outcome": outcome, "detail": found[outcome], **facts}
        detail = "the bystander waited for the holder" if self.waited else "every check passed"
        return {"outcome": "ok", "detail": detail + f" ({self.covers})" * bool(self.covers), **facts}
