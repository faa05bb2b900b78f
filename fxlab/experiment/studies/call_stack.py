"""How torch.compile gets to Tracer.trace, caught in the act."""

import traceback
from typing import Any

import torch

from ...results.outcomes import Invalid
from ...results.timeline import fx_flag
from ..harness import gates
from ..hazards.compiling import step


def perform() -> dict[str, Any]:
    seen: dict[str, Any] = {}

    def look() -> None:
        frames = [
            {"file": frame.f_code.co_filename, "line": line, "function": frame.f_code.co_qualname}
            for frame, line in traceback.walk_stack(None)
            if frame.f_globals.get("__name__", "").startswith("torch")
        ][::-1]
        end = [frame["function"] for frame in frames].index("Tracer.trace")
        seen.update(frames=frames[: end + 1], flag=fx_flag(), is_compiling=torch.compiler.is_compiling())

    gates.in_next_trace(look)
    torch.compile(step, backend="aot_eager")(torch.ones(4))
    if not seen:
        raise Invalid("the compile never entered Tracer.trace")
    return {**seen, "flag_afterwards": fx_flag()}
