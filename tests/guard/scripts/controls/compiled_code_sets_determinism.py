"""Compiled code that switches determinism off, beside a thread that only ticks, sees the value that it was called with."""

import threading
import time

import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()


def heartbeat():
    while True:
        time.sleep(0.005)


@torch.compile(backend="eager", fullgraph=True)
def step(x):
    scale = 2 if torch.are_deterministic_algorithms_enabled() else 3
    torch.use_deterministic_algorithms(False)
    return x * scale


threading.Thread(target=heartbeat, daemon=True).start()
torch.use_deterministic_algorithms(True)
got = step(torch.ones(1)).item()
assert got == 2, f"got {got}"
