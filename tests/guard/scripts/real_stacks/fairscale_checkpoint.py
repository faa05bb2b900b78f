"""With no option, fairscale's hand-written checkpoint gives right gradients beside a prefetch thread."""

import torch
from fairscale.nn.checkpoint import checkpoint_wrapper
from parts import gradients_beside_prefetch
from torch import nn

import fxlab.guard


def step(wrap):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8), nn.Dropout()) for _ in range(3)]
    model = nn.Sequential(*map(wrap, blocks))
    return gradients_beside_prefetch(model, lambda model: model(torch.ones(4, 8)).square().sum())


right = step(lambda block: block)
assert step(checkpoint_wrapper) != right, "plain torch is right"

fxlab.guard.install(strict=True)
assert step(checkpoint_wrapper) == right
