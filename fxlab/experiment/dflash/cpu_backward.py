"""A backward for flex_attention on a CPU, where torch has none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .mask import DraftMask

QUERIES_AT_A_TIME = 128


class FlexWithBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, flex: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: DraftMask
    ) -> Tensor:
        out = flex(q.detach(), k.detach(), v.detach(), mask)
        ctx.save_for_backward(q, k, v, out)
        ctx.mask = mask
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, Tensor, Tensor, Tensor, None]:
        """Recompute the weights for a few queries at a time, over only the keys that they can see."""
        q, k, v, out = (saved[0] for saved in ctx.saved_tensors)  # a batch is one sequence
        mask: DraftMask = ctx.mask
        kv_heads, _, width = k.shape
        scale = width**-0.5
        d_q, d_k, d_v = torch.empty_like(q), k.new_zeros(k.shape), v.new_zeros(v.shape)
        row_sums = (d_out[0] * out).sum(-1, keepdim=True)
        step = max(QUERIES_AT_A_TIME // mask.block, 1) * mask.block
        for start in range(0, q.shape[1], step):
            rows = slice(start, start + step)
            anchors = mask.anchor_of[rows]
            seen_by_all, seen_by_any = int(anchors[0]), int(anchors[-1])
            own = slice(mask.context + start, mask.context + start + len(anchors))
            keys, values = (torch.cat([t[:, :seen_by_any], t[:, own]], dim=1) for t in (k, v))
            hidden = torch.cat(
                [
                    torch.arange(seen_by_all, seen_by_any) >= anchors[:, None],
                    mask.block_of[own] != mask.block_of[own, None],
                ],
                dim=1,
            )
            # Query heads that share a key head are stacked, so their gradients add up in one product.
            queries, d_rows, sums = (
                t[:, rows].reshape(kv_heads, -1, t.shape[-1]) for t in (q, d_out[0], row_sums)
            )
            queries = queries * scale
            scores = queries @ keys.mT
            scores.view(len(q), len(anchors), -1)[..., seen_by_all:].masked_fill_(hidden, -torch.inf)
            weights = scores.softmax(-1)
            d_scores = torch.bmm(d_rows, values.mT, out=scores).sub_(sums).mul_(weights)
            d_q[:, rows] = (d_scores @ keys).mul_(scale).view(len(q), -1, width)
            for total, part in ((d_k, d_scores.mT @ queries), (d_v, weights.mT @ d_rows)):
                total[:, :seen_by_any] += part[:, :seen_by_any]
                total[:, own] = part[:, seen_by_any:]
        return None, d_q[None], d_k[None], d_v[None], None
