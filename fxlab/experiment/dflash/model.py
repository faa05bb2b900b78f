"""The frozen target, the DFlash drafter, and its loss."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .mask import DraftMask
from .settings import Settings

MASK_TOKEN = 256  # the text is bytes
VOCABULARY = 257
TARGET_LAYERS = 2
LOSS_DECAY = 7

Linear = partial(nn.Linear, bias=False)
Attend = Callable[[Tensor, Tensor, Tensor, DraftMask], Tensor]


def rotation(positions: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and sines."""
    rates = 10_000 ** -torch.arange(0, 1, 2 / head_dim, device=positions.device)
    angles = (positions[:, None] * rates).repeat(1, 2)
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)


class Layer(nn.Module):
    """Pre-norm, in Qwen3's style. Keys and values come from the context, then from the layer's input."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.head_dim = settings.head_dim
        width, kv_width = settings.width, settings.kv_heads * self.head_dim
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query_norm, self.key_norm = nn.RMSNorm(self.head_dim), nn.RMSNorm(self.head_dim)
        self.query, self.out = Linear(width, width), Linear(width, width)
        self.key, self.value = Linear(width, kv_width), Linear(width, kv_width)
        self.gate, self.up = Linear(width, 3 * width), Linear(width, 3 * width)
        self.down, self.dropout = Linear(3 * width, width), nn.Dropout(settings.dropout)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim)).transpose(0, 1).contiguous()[None]

    def forward(
        self, x: Tensor, context: Tensor, cos: Tensor, sin: Tensor, attend: Callable[..., Tensor]
    ) -> Tensor:
        normed = self.attention_norm(x)
        both = torch.cat([context.to(normed.dtype), normed])
        q = rotate(self.query_norm(self._heads(self.query(normed))), cos[len(context) :], sin[len(context) :])
        k = rotate(self.key_norm(self._heads(self.key(both))), cos, sin)
        v = self._heads(self.value(both))
        x = x + self.out(attend(q.to(v.dtype), k.to(v.dtype), v)[0].transpose(0, 1).flatten(1))
        normed = self.mlp_norm(x)
        return x + self.dropout(self.down(F.silu(self.gate(normed)) * self.up(normed)))


class Target(nn.Module):
    """A small causal transformer with seeded, untrained weights. It stands in for the large model."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.head_dim = settings.head_dim
        width = settings.width
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), Linear(width, VOCABULARY)
        self.layers = nn.ModuleList(Layer(settings) for _ in range(TARGET_LAYERS))
        self.requires_grad_(False).eval()

    def forward(self, tokens: Tensor) -> Tensor:
        """Every layer's output, side by side."""

        def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

        x, outputs = self.embedding(tokens), []
        cos, sin = rotation(torch.arange(len(tokens), device=tokens.device), self.head_dim)
        for layer in self.layers:
            x = layer(x, x[:0], cos, sin, causal)
            outputs.append(x)
        return torch.cat(outputs, dim=-1)


class Drafter(nn.Module):
    def __init__(self, settings: Settings, target: Target) -> None:
        super().__init__()
        self.head_dim = settings.head_dim
        width = settings.width
        self.embedding, self.head = target.embedding, target.head
        self.context = nn.Sequential(Linear(TARGET_LAYERS * width, width), nn.RMSNorm(width))
        self.layers = nn.ModuleList(Layer(settings) for _ in range(settings.layers))
        self.final_norm = nn.RMSNorm(width)

    def forward(self, tokens: Tensor, hidden: Tensor, mask: DraftMask, attend: Attend) -> Tensor:
        """The loss: slot k of each block predicts the token k places after the block's anchor."""
        slot = torch.arange(len(mask.anchor_of), device=tokens.device) % mask.block
        positions = mask.anchor_of + slot
        labels = tokens[positions]
        x = self.embedding(torch.where(slot == 0, labels, MASK_TOKEN))
        context = self.context(hidden)
        cos, sin = rotation(
            torch.cat([torch.arange(len(tokens), device=tokens.device), positions]), self.head_dim
        )

        def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attend(q, k, v, mask)

        for layer in self.layers:
            replay = layer.dropout.p > 0  # restoring a shared generator would rewind it for other threads
            x = checkpoint(
                layer, x, context, cos, sin, masked, use_reentrant=False, preserve_rng_state=replay
            )
        losses = F.cross_entropy(self.head(self.final_norm(x)).float(), labels, reduction="none")
        weights = torch.exp(-(slot - 1) / LOSS_DECAY) * (slot > 0)
        return (losses * weights).sum() / weights.sum()
