"""A trace's patches on nn.Module affect only the threads that take part in that trace."""

import threading
from concurrent.futures import thread as thread_pool
from typing import Any

from torch.fx import _symbolic_trace

from .edits import Edits
from .rewriting import BODY, rewrite
from .trace_threads import Route, hand_over


def apply(edits: Edits) -> None:
    routed = {"_PatchedFnSetAttr(": "_guard_routed(cls, name, new_fn)"}
    rewrite(edits, _symbolic_trace, "_Patcher.patch_method", routed, _guard_routed=_routed)
    for module, function in ((threading, "Thread.start"), (thread_pool, "_WorkItem.__init__")):
        rewrite(edits, module, function, {BODY: "_guard_hand_over(self)\n..."}, _guard_hand_over=hand_over)


def _routed(cls: type, name: str, traced: Any) -> Any:
    route = Route(cls, name, traced)
    return _symbolic_trace._PatchedFnSetAttr(cls, name, route.plain, route)
