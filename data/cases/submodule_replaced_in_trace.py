"""A symbolic trace must survive another thread's replacing one of the model's submodules."""

from concurrent.futures import ThreadPoolExecutor

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.activation = torch.nn.Tanh()

    def forward(self, x):
        other_thread.submit(setattr, self, "activation", replacement).result(60)
        return self.activation(x)


other_thread, replacement = ThreadPoolExecutor(1), torch.nn.ReLU()
other_thread.submit(int).result(60)
torch.fx.symbolic_trace(Model())
