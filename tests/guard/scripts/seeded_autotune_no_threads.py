"""Stock Inductor times its kernels on random inputs. That must leave the seeded stream alone."""

import os

os.environ["TORCHINDUCTOR_FREEZING"] = "1"
os.environ["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"
import torch

model, x = torch.nn.Linear(16, 48).eval(), torch.ones(4, 16)
torch.manual_seed(0)
expected = torch.rand(2).tolist()
torch.manual_seed(0)
with torch.no_grad():
    torch.compile(model, mode="max-autotune-no-cudagraphs")(x)
assert torch.rand(2).tolist() == expected
