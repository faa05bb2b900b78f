"""A trace's patches on nn.Module affect only the threads that take part in that trace.

Torch: Tracer.trace replaces nn.Module.__call__ and __getattr__ for the whole process.
Fails: another thread calls any module meanwhile. The call goes to the tracer, which raises NameError.
Change: each thread gets the tracer's method or the original, as trace_threads.py decides. A forked child
    undoes the patches of traces whose threads it does not have.
Assumes: traced code hands work to other threads in one of the ways that hand_overs.py lists. If another
    thread uses the model, and the graph then gains a constant tensor, the trace fails.
"""

import os
import threading

from torch.fx import _symbolic_trace

from . import hand_overs
from .edits import Edits
from .rewriting import rewrite
from .trace_threads import Route, open_routes, refuse_baked_weights


def apply(edits: Edits) -> None:
    hand_overs.listen(edits)
    routed = {"_PatchedFnSetAttr(": "_guard_route(self, cls, name, new_fn)"}
    rewrite(edits, _symbolic_trace, "_Patcher.patch_method", routed, _guard_route=Route)
    checked = {"return self.graph": "_guard_refuse_baked_weights(self)\n..."}
    rewrite(edits, _symbolic_trace, "Tracer.trace", checked, _guard_refuse_baked_weights=refuse_baked_weights)


def _end_other_threads_traces() -> None:
    for route in open_routes.copy():
        if route.thread != threading.get_ident():
            route.patcher.__exit__(None, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_other_threads_traces)
