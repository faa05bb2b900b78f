"""Compiled flex with the DFlash mask, against dense attention: values and gradients."""

from __future__ import annotations

from typing import Any

import torch

from ..dflash.attention import Attention
from ..dflash.forward_only import dense_attention, inputs
from ..dflash.process_setup import configure_process
from ..dflash.settings import Settings
from ..harness.child import set_up


def perform(settings: Settings) -> dict[str, Any]:
    """At the longest length."""
    configure_process(settings.intra_op_threads)
    attention = Attention(settings, set_up(device=settings.device))
    *tensors, mask = inputs(settings, max(settings.lengths), settings.device)
    q, k, v = (tensor.requires_grad_() for tensor in tensors)
    upstream = torch.randn_like(q)

    def both_ways(attend: Any) -> tuple[torch.Tensor, ...]:
        out = attend(q, k, v, mask)
        return out, *torch.autograd.grad(out, (q, k, v), upstream)

    pairs = zip(both_ways(attention), both_ways(dense_attention), strict=True)
    out_error, *gradient_errors = ((ours - dense).abs().max().item() for ours, dense in pairs)
    tolerance = 1e-4 if settings.device == "cpu" else 0.1  # a GPU runs in bf16
    is_close = all(error < tolerance for error in (out_error, *gradient_errors))  # which NaN is not
    return {
        "outcome": "ok" if is_close else "wrong",
        "detail": "" if is_close else f"flex differs from dense attention by {tolerance} or more",
        "device": settings.device,
        "output_error": out_error,
        "gradient_error": torch.tensor(gradient_errors).max().item(),
        "context": max(settings.lengths),
        **attention.counts(),
    }
