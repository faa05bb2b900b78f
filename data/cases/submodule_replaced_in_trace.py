"""symbolic_trace raises, if another thread replaces one of the model's submodules meanwhile.

Expected: the trace records the old submodule or the new one.

Got: `NameError: module is not installed as a submodule`.

Cause: the tracer lists the submodules once, at its start, and does not know one that comes later.

Fix: when a module is not in that list, look for it in the model again before raising.
"""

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
