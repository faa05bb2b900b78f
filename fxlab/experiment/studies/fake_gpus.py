"""How many graphs dynamo makes for real flex attention, on fake tensors that claim to be on several GPUs.

This is dynamo alone. AOTAutograd and Inductor do not run, and their guards may call for more graphs.
"""

import random
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ..dflash.settings import DYNAMIC
from ..harness.child import set_up

QUERIES, BLOCK = 256, 128
# Kinds of call that cannot share a graph: with grad mode on or off, and with one mask function or another.
VARIANTS = (("training", True, False), ("evaluation", False, False), ("a second mask", True, True))


def _inputs(device: str, keys: int, other_mask: bool) -> tuple[Any, ...]:
    q, k, v = (torch.empty(1, 4, length, 64, device=device) for length in (QUERIES, keys, keys))
    rows, columns = QUERIES // BLOCK, -(-keys // BLOCK)
    counts = torch.empty(1, 1, rows, dtype=torch.int32, device=device)
    indices = torch.empty(1, 1, rows, columns, dtype=torch.int32, device=device)
    anchor_of = torch.empty(QUERIES, dtype=torch.long, device=device)
    masks = (lambda b, h, i, j: j < anchor_of[i]), (lambda b, h, i, j: j <= i)
    blocks = (counts, indices, None, None, counts, indices, None, None)
    return q, k, v, BlockMask((QUERIES, keys), *blocks, (BLOCK, BLOCK), masks[other_mask])


def _attend(q: Any, k: Any, v: Any, mask: Any) -> Any:
    """Returns None from a call that runs uncompiled, since fake tensors cannot be computed with."""
    return flex_attention(q, k, v, block_mask=mask) if torch.compiler.is_dynamo_compiling() else None


def perform(
    gpus: list[int],
    lengths: int,
    recompile_limit: int = 8,
    dynamic: str = "auto",
    variants: int = 1,
    in_step: bool = True,
    remedy: str = "none",
) -> dict[str, Any]:
    """Every GPU meets every length: in the same order if `in_step`, and else each in an order of its own."""
    set_up(remedy)
    torch._dynamo.config.recompile_limit = recompile_limit
    graphs, calls = [], []

    def backend(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return lambda *args: [args[-1]]

    fast = torch.compile(_attend, backend=backend, dynamic=DYNAMIC[dynamic])
    sizes = random.Random(0).sample(range(400, 4000), lengths)
    for step in range(lengths):
        for variant, has_grad, other_mask in VARIANTS[:variants]:
            for number, gpu in enumerate(gpus):
                device, keys = f"cuda:{gpu}", sizes[step if in_step else (step + number) % lengths]
                with FakeTensorMode():
                    inputs = _inputs(device, keys, other_mask)
                with torch.set_grad_enabled(has_grad):
                    compiled = fast(*inputs) is not None
                calls.append(
                    {"fake_device": device, "variant": variant, "length": keys, "compiled": compiled}
                )
    eager = sum(not call["compiled"] for call in calls)
    return {
        "outcome": "uncompiled" if eager else "ok",
        "devices": len(gpus),
        "compiles": len(graphs),
        "eager_calls": eager,
        "calls": calls,
    }
