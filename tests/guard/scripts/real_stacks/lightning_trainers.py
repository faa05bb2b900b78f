"""Under own_rng, three Lightning trainers in threads reach the weights that they reach one after another."""

from functools import partial

import lightning
import torch
from parts import in_threads, serially
from torch import nn
from torch.utils.data import DataLoader

import fxlab.guard


class Regression(lightning.LightningModule):
    def __init__(self, meet, is_compiled):
        super().__init__()
        self.meet = meet
        layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.layers = torch.compile(layers, backend="aot_eager", dynamic=False) if is_compiled else layers

    def training_step(self, batch):
        self.meet()
        return (self.layers(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(seed, meet, is_compiled):
    torch.manual_seed(seed)
    meet()
    model = Regression(meet, is_compiled)
    size = 2 + seed  # so that each trainer compiles a graph of its own
    batches = DataLoader(torch.rand(2 * size, 4), batch_size=size, shuffle=True)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
    trainer.fit(model, batches)
    assert trainer.global_step == 4
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


eager, compiled = partial(train, is_compiled=False), partial(train, is_compiled=True)
serial_eager, serial_compiled = serially(eager), serially(compiled)
# Only in eager mode, since compiles that overlap on plain torch could spoil the rest of this program.
assert in_threads(eager) != serial_eager, "plain torch keeps the trainers' seeds apart"
torch.compiler.reset()

fxlab.guard.install(strict=True, own_rng=True)
assert in_threads(eager) == serial_eager
assert in_threads(compiled) == serial_compiled
