"""A trace's patches on nn.Module affect only the threads that take part in that trace.

Torch: Tracer.trace replaces nn.Module.__call__ and __getattr__ for the whole process.
Fails: another thread calls any module meanwhile. The call goes to the tracer, which raises NameError.
Change: each thread gets the tracer's method or the original, as trace_threads.py decides. A forked child
    undoes the patches of traces whose threads it does not have.
Assumes: traced code hands work to other threads in one of the ways that hand_overs.py lists. If another
    thread uses the model, and the graph then gains a constant tensor, the trace fails.
"""

import threading

from torch.fx import _symbolic_trace

from ..editing.edits import Edits
from ..services import hand_overs
from ..services.scopes import in_forked_child
from ..services.trace_threads import open_routes


def apply(edits: Edits) -> None:
    edits.needs(hand_overs.apply)
    routed = "_guard.trace_threads.Route(self, cls, name, new_fn) if isinstance(cls, type) else ..."
    edits.rewrite(_symbolic_trace, "_Patcher.patch_method", {"_PatchedFnSetAttr(": routed})
    checked = {"return self.graph": "_guard.trace_threads.refuse_baked_weights(self)\n..."}
    afresh = "vars(self).pop('_guard_constants', None)\n..."  # this tracer's last trace may have failed
    edits.rewrite(_symbolic_trace, "Tracer.trace", checked, afresh)


def _end_other_threads_traces() -> None:
    for route in open_routes.copy():
        if route.thread != threading.get_ident():
            route.patcher.__exit__(None, None, None)


in_forked_child(_end_other_threads_traces)
