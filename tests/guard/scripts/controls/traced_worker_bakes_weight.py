"""A traced forward that uses a parameter on a worker thread must read the parameter, not a copy."""

from concurrent.futures import ThreadPoolExecutor

import torch

pool = ThreadPoolExecutor(1)


class Branch(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2, 2))

    def branch(self, x):
        return x @ (self.weight * 0.5)

    def forward(self, x):
        return pool.submit(self.branch, x).result(30)


model, x = Branch(), torch.ones(2)
traced = torch.fx.symbolic_trace(model)
with torch.no_grad():
    model.weight.mul_(3)  # an optimiser step
print("model", model(x).tolist(), "traced", traced(x).tolist(), "parameters", len(list(traced.parameters())))
assert torch.equal(traced(x), model(x))
