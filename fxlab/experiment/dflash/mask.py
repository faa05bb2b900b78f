"""The DFlash mask. Keys are the context followed by the draft; queries are the draft alone."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask


class DraftMask(NamedTuple):
    anchor_of: Tensor  # for each query, its block's anchor; ascending
    block_of: Tensor  # for each key, its block's number, or -1 in the context
    context: int
    block: int
    blocks: BlockMask

    def dense(self) -> Tensor:
        """The same mask as a table of booleans, built without the mask function."""
        queries = len(self.anchor_of)
        sees_context = torch.arange(self.context, device=self.anchor_of.device) < self.anchor_of[:, None]
        own_block = torch.block_diag(*torch.ones(queries // self.block, self.block, self.block))
        return torch.cat([sees_context, own_block.bool().to(sees_context.device)], dim=1)


def sample_anchors(context: int, count: int, block: int, generator: torch.Generator) -> Tensor:
    """Distinct positions, in order, each with a whole block of text after it."""
    return (torch.randperm(context - block, generator=generator)[:count] + 1).sort().values


def draft_mask(anchors: Tensor, context: int, block: int) -> DraftMask:
    anchor_of = anchors.repeat_interleave(block)
    own = torch.arange(len(anchor_of), device=anchors.device) // block
    block_of = torch.cat([own.new_full((context,), -1), own])

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """The context before the block's anchor, and all of the block itself."""
        return (key < anchor_of[query]) | (block_of[key] == own[query])

    blocks = create_block_mask(visible, None, None, len(anchor_of), len(block_of), device=anchors.device)
    return DraftMask(anchor_of, block_of, context, block, blocks)
