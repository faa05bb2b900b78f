"""Tell dynamo to run the plain function, and not raise, when it believes that FX is tracing."""

import torch._dynamo


def enter_thread() -> None:
    torch._dynamo.config.error_on_nested_fx_trace = False
