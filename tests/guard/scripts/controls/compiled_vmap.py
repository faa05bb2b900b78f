"""One thread: vmap inside a compiled function is captured whole."""

import torch

rows = torch.arange(6.0).view(2, 3)
norms = torch.compile(lambda x: torch.vmap(torch.linalg.norm)(x), backend="eager", fullgraph=True)
assert torch.allclose(norms(rows), rows.norm(dim=1))
