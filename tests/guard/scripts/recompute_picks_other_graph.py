"""Two threads share a compiled, checkpointed block; one's new shape falls between the other's forward and backward."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import statically_known_true as known
from torch.utils.checkpoint import checkpoint

BLOCKS = dict(
    mlp=lambda x, w: F.gelu(x @ w) @ w,
    attention=lambda x, w: ((x @ w) @ x.T).softmax(-1) @ x,
    norm=lambda x, w: F.layer_norm(x @ w, (8,)).tanh() * x.mean(0),
    layout=lambda x, w: (w.T @ x.T).sin().T if known(x.shape[0] % 4 == 0) else (x @ w).sin(),
)  # only this one is contrived
other, verdicts = ThreadPoolExecutor(1), {}
for name, block in BLOCKS.items():
    fast = torch.compile(block, backend="aot_eager")
    x, w = torch.randn(8, 8), torch.randn(8, 8, requires_grad=True)
    loss = checkpoint(fast, x, w, use_reentrant=False).square().sum()
    other.submit(lambda: checkpoint(fast, torch.randn(6, 8), w, use_reentrant=False)).result(60)
    (want,) = torch.autograd.grad(block(x, w).square().sum(), w)
    try:
        verdicts[name] = (
            "right"
            if torch.allclose(torch.autograd.grad(loss, w)[0], want, atol=1e-2, rtol=1e-3)
            else "SILENTLY WRONG"
        )
    except Exception as error:
        verdicts[name] = type(error).__name__
print(verdicts)
assert set(verdicts.values()) == {"right"}
