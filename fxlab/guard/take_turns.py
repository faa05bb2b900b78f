"""Traces, exports and compiles take turns; calls to code that is already compiled do not.

Torch: a trace patches nn.Module and several globals, and restores what it found. Only compiles take a lock.
Fails: two traces overlap and restore in the wrong order, so the patches stay for good.
Change: traces and exports queue for the compile lock too. Eager cond, scan and flex attention trace their
    backward on every step, so they take no turn, and the state that they need is kept per thread.
Assumes: the thread whose turn it is does not wait for one in the queue. If it does, see turn_lock.py.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch.export import _trace, exported_program
from torch.fx import _symbolic_trace, graph
from torch.fx.experimental import proxy_tensor

from .edits import Edits
from .import_hook import rewrite_later
from .per_thread import Container, localise
from .rewriting import BODY, rewrite
from .turn_lock import TurnLock

MAKE_FX_STATE = ("CURRENT_DECOMPOSITION_TABLE", "ORIGINAL_ATEN", "_CURRENT_MAKE_FX_TRACER")


class _PatchesNothing(_symbolic_trace._Patcher):
    """make_fx's patches on nn.Module only pass calls through, but a compile beside it would see them."""

    def patch(self, *args: Any, **kwargs: Any) -> None:
        pass

    patch_method = patch


def apply(edits: Edits) -> None:
    lock = TurnLock(convert_frame.compile_lock)

    @contextlib.contextmanager
    def turn(needed: bool = True) -> Iterator[None]:
        held = lock.tracing() if needed else contextlib.nullcontext()
        # A backward inside the trace must stay on this thread, which has the turn and the state.
        with held, torch.autograd.set_multithreading_enabled(False):
            yield

    def make_fx_turn() -> Any:
        callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
        return turn(needed=not any(name.startswith("torch._higher_order_ops") for name in callers))

    @contextlib.contextmanager
    def patcher(tracer: Any, new_patcher: Callable[[], Any]) -> Iterator[Any]:
        if type(tracer) is proxy_tensor.PythonKeyTracer and not lock.is_mine():
            yield _PatchesNothing()
            return
        with turn(), new_patcher() as real:
            try:
                yield real
            finally:
                lock.wait_for_later_turns()

    edits.set(convert_frame, "compile_lock", lock)
    progress = {BODY: "_guard_progress()\n..."}
    rewrite(edits, graph, "Graph.create_node", progress, _guard_progress=lock.note_progress)
    building = {BODY: "with _guard_building(): ..."}
    rewrite_later(
        edits, "torch._inductor.compile_fx", "compile_fx_inner", building, _guard_building=lock.building
    )
    in_turn = {BODY: "with _guard_turn(): ..."}
    patching = {"_new_patcher()": "_guard_patcher(self, _new_patcher)"}
    rewrite(edits, _symbolic_trace, "Tracer.trace", patching, _guard_patcher=patcher)
    # These change global state before they reach Tracer.trace, so their turn starts earlier.
    rewrite(edits, proxy_tensor, "_MakefxTracer.trace", in_turn, _guard_turn=make_fx_turn)
    rewrite(edits, _trace, "_export", in_turn, _guard_turn=turn)
    rewrite(edits, _trace, "_export_for_training", in_turn, _guard_turn=turn)
    rewrite(edits, exported_program, "ExportedProgram.run_decompositions", in_turn, _guard_turn=turn)

    state = {name: vars(proxy_tensor).get(name, ...) for name in MAKE_FX_STATE}
    shared = {name: value for name, value in state.items() if value is None or isinstance(value, dict)}
    localise(edits, proxy_tensor, shared, "torch._higher_order_ops.utils")
    modes = "_mode_stack_state_for_pre_dispatch"
    localise(edits, torch._ops, {modes: getattr(torch._ops, modes)}, own=Container)
