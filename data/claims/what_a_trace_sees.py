"""Look at the flag's module before and during a trace, and print what is there."""

import json
import sys

import torch

NAME, FLAG = "torch.fx._symbolic_trace", "_is_fx_tracing_flag"
current, original = sys.modules[NAME], torch.fx.Tracer.trace.__globals__
holders = [m for name, m in list(sys.modules.items()) if name.startswith("torch.") and m is not current]
seen = {
    "type before": type(original[FLAG]).__name__ if FLAG in original else None,
    "is swapped": vars(current) is not original,
    "modules holding the old one's functions": sum(
        any(type(value) is type(lambda: 0) and value.__globals__ is original for value in vars(m).values())
        for m in holders
        if m is not None
    ),
}


def traced(x):
    seen["type during"] = type(original[FLAG]).__name__
    seen["in the original"], seen["asked from outside"] = bool(original[FLAG]), bool(getattr(current, FLAG))
    return x


torch.fx.symbolic_trace(traced)
print(json.dumps(seen))
