"""Each thread has its own FX tracing flag, so the safety check sees only its own trace."""

from torch.fx import _symbolic_trace

from .edits import CannotApply, Edits, NotNeeded
from .per_thread import localise


def apply(edits: Edits) -> None:
    if hasattr(_symbolic_trace, "_is_fx_tracing_tls"):
        raise NotNeeded("this torch already keeps the flag per thread")
    if not hasattr(_symbolic_trace, "_is_fx_tracing_flag"):
        raise CannotApply("torch.fx._symbolic_trace has no _is_fx_tracing_flag")
    localise(edits, _symbolic_trace, {"_is_fx_tracing_flag": False}, "torch._higher_order_ops.utils")
