"""Why torch.compile breaks under threads, and how to fix it."""
