"""Each thread has its own FX tracing flag, so the safety check sees only its own trace.

Torch: up to 2.13, Tracer.trace sets a global flag, and a compiled function refuses to run while it is set.
Fails: one thread compiles, which traces. Another calls a compiled function meanwhile, and raises
    "Detected that you are using FX to symbolically trace a dynamo-optimized function".
Change: each thread has its own value of the flag.
Assumes: another thread is being traced only if the tracer has handed it a proxy.
"""

from torch.fx import _symbolic_trace

from ..editing.edits import Edits
from ..editing.errors import NotNeeded
from ..services.per_thread import Variable, localise
from ..services.trace_threads import thread_served


class _Flag(Variable):
    def _inherited(self) -> object:
        return self.get(thread_served(with_proxy=True), self.idle)


def apply(edits: Edits) -> None:
    if hasattr(_symbolic_trace, "_is_fx_tracing_tls"):
        raise NotNeeded("this torch already keeps the flag per thread")
    localise(
        edits, _symbolic_trace, {"_is_fx_tracing_flag": False}, "torch._higher_order_ops.utils", own=_Flag
    )
