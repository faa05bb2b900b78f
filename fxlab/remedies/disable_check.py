"""Strategy 2: make the check always false."""


def never_tracing() -> bool:
    return False


def patch() -> None:
    from torch.fx import _symbolic_trace

    # New code in the old function also reaches wrappers that captured it before now.
    _symbolic_trace.is_fx_symbolic_tracing.__code__ = never_tracing.__code__
