"""Tell dynamo to compile even when it believes that FX is tracing."""

import torch._dynamo


def enter_thread() -> None:
    torch._dynamo.config.force_compile_during_fx_trace = True
