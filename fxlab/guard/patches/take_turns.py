"""Traces, exports and compiles take turns; calls to code that is already compiled do not.

Torch: a trace patches nn.Module and several globals, and restores what it found. Only compiles take a lock.
Fails: two traces overlap and restore in the wrong order, so the patches stay for good.
Change: traces and exports queue for the compile lock too. Eager cond, scan and flex attention trace their
    backward on every step, so they take no turn, and the state that they need is kept per thread.
Assumes: the thread whose turn it is does not wait for one in the queue. If it does, see turns.py.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import _trace, exported_program
from torch.fx import _symbolic_trace, graph
from torch.fx.experimental import proxy_tensor

from ..editing.edits import Edits
from ..editing.templates import inside
from ..services import compiles
from ..services.per_thread import Container, localise
from ..services.turns import Turn

MAKE_FX_STATE = ("CURRENT_DECOMPOSITION_TABLE", "ORIGINAL_ATEN", "_CURRENT_MAKE_FX_TRACER")


class _PatchesNothing(_symbolic_trace._Patcher):
    """make_fx's patches on nn.Module only pass calls through, but a compile beside it would see them."""

    def patch(self, *args: Any, **kwargs: Any) -> None:
        pass

    patch_method = patch


class TraceTurn(Turn):
    """A turn in which a backward pass stays on this thread, which has the trace's state.

    Args:
        is_needed: if not, the thread joins no queue, and only its backward passes are kept on it.
    """

    def __init__(self, is_needed: bool = True) -> None:
        super().__init__()
        self.is_needed = is_needed
        self.was_multithreaded = torch._C._is_multithreading_enabled()

    def begin(self) -> None:
        if self.is_needed:
            super().begin()
        torch._C._set_multithreading_enabled(False)

    def end(self) -> None:
        torch._C._set_multithreading_enabled(self.was_multithreaded)
        super().end()


def is_eager_control_flow() -> bool:
    """Whether cond, scan or flex attention has called make_fx.

    This reads the stack, because no hook could replace it: those operators call make_fx from some thirty
    places, in both passes. A wrong "no" only makes a thread wait for its turn.
    """
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch._higher_order_ops") for name in callers)


def patches_torch(tracer: Any) -> bool:
    """A make_fx that has taken no turn is eager control flow."""
    return type(tracer) is not proxy_tensor.PythonKeyTracer or Turn.mine() is not None


@contextlib.contextmanager
def patcher(turn: TraceTurn, new_patcher: Callable[[], Any]) -> Iterator[Any]:
    if not turn.is_needed:
        yield _PatchesNothing()
        return
    with new_patcher() as real:
        try:
            yield real
        finally:
            turn.wait_for_later_turns()


def apply(edits: Edits) -> None:
    edits.needs(compiles.apply)
    edits.listen(compiles.around_compile, functools.partial(Turn, is_compile=True))
    edits.rewrite(graph, "Graph.create_node", "_guard.turns.show_progress()\n...")
    edits.rewrite("torch._inductor.compile_fx", "compile_fx_inner", inside("turns.Build()", "_build"))

    in_turn = inside("take_turns.TraceTurn(_guard.take_turns.patches_torch(self))", "_turn")
    patching = {"_new_patcher()": "_guard.take_turns.patcher(_turn, _new_patcher)"}
    edits.rewrite(_symbolic_trace, "Tracer.trace", {"with _new_patcher(": in_turn}, patching)
    # These change global state before they reach Tracer.trace, so their turn starts earlier.
    in_turn = inside("take_turns.TraceTurn(not _guard.take_turns.is_eager_control_flow())", "_turn")
    edits.rewrite(proxy_tensor, "_MakefxTracer.trace", in_turn)
    whole = inside("take_turns.TraceTurn()", "_turn")
    edits.rewrite(_trace, "_export", whole)
    edits.rewrite(_trace, "_export_for_training", whole)
    edits.rewrite(exported_program, "ExportedProgram.run_decompositions", whole)

    state = {name: vars(proxy_tensor).get(name, ...) for name in MAKE_FX_STATE}
    shared = {name: value for name, value in state.items() if value is None or isinstance(value, dict)}
    localise(edits, proxy_tensor, shared, "torch._higher_order_ops.utils")
    modes = "_mode_stack_state_for_pre_dispatch"
    localise(edits, torch._ops, {modes: getattr(torch._ops, modes)}, own=Container)
