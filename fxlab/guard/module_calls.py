"""A trace's patches on nn.Module affect only the threads that take part in that trace.

Torch: Tracer.trace replaces nn.Module.__call__ and __getattr__ for the whole process.
Fails: another thread calls any module meanwhile. The call goes to the tracer, which raises NameError.
Change: each thread gets the tracer's method or the original, as trace_threads.py decides. A forked child
    undoes the patches of traces whose threads it does not have.
Assumes: traced code hands work to other threads in one of the ways that trace_threads.py lists.
"""

import os
import queue
import sys
import threading
from concurrent.futures import thread as thread_pool

import torch
from torch.fx import _symbolic_trace, proxy

from .edits import Edits
from .rewriting import BODY, rewrite
from .trace_threads import Route, give, open_routes, take, warn_if_outsider

TASK = "task" if sys.version_info >= (3, 14) else "fn, args, kwargs"
# Where a job is handed over, and where a thread begins it. Dynamo is not to see these calls.
HAND_OVERS = (
    (threading, "Thread.start", "_guard_give(self, *vars(self).values())"),
    (thread_pool, "_WorkItem.__init__", f"_guard_give(self, {TASK})"),
    (thread_pool, "_WorkItem.run", "_guard_take(self, is_all_it_does=True)"),
    (queue, "Queue._put", "_guard_give(self, item)"),
    (queue, "Queue._get", "_guard_take(self, is_all_it_does=False)"),
)


def apply(edits: Edits) -> None:
    routed = {"_PatchedFnSetAttr(": "_guard_route(self, cls, name, new_fn)"}
    rewrite(edits, _symbolic_trace, "_Patcher.patch_method", routed, _guard_route=Route)
    noticing = {BODY: "_guard_warn_if_outsider(self)\n..."}
    rewrite(edits, proxy, "TracerBase.create_proxy", noticing, _guard_warn_if_outsider=warn_if_outsider)
    hooks = {"_guard_give": give, "_guard_take": take, "_guard_in_dynamo": torch.compiler.is_dynamo_compiling}
    for module, function, call in HAND_OVERS:
        if module is not queue or queue.Queue.__module__ == "queue":  # gevent has a Queue of its own
            # With no trace open this calls nothing, so it also works under a mock, and at shutdown.
            in_a_trace = {BODY: f"if _guard_traces and not _guard_in_dynamo(): {call}\n..."}
            rewrite(edits, module, function, in_a_trace, _guard_traces=open_routes, **hooks)


def _end_other_threads_traces() -> None:
    for route in open_routes.copy():
        if route.thread != threading.get_ident():
            route.patcher.__exit__(None, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_other_threads_traces)
