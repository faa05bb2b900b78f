"""No thread bug: spectral norm's own state moves between a checkpoint's two passes."""

import threading

import torch
from torch.utils.checkpoint import checkpoint

threading.Thread(target=threading.Event().wait, daemon=True).start()
torch.manual_seed(0)
block = torch.nn.Sequential(torch.nn.utils.spectral_norm(torch.nn.Linear(32, 32)), torch.nn.Tanh())
checkpoint(block, torch.randn(4, 32, requires_grad=True), use_reentrant=False).sum().backward()
