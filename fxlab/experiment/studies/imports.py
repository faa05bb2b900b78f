"""What a bare `import torch` loads. Needs a fresh interpreter."""

import importlib
import sys
from typing import Any

MODULES = ("torch.fx._symbolic_trace", "torch._dynamo.eval_frame")


def perform() -> dict[str, Any]:
    importlib.import_module("torch")
    return {"loaded": {name: name in sys.modules for name in MODULES}}
