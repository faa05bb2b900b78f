"""No race: three threads take turns to index past the end of a list, inside a compiled function."""

import threading

import torch

getattr(
    torch._C, "_ensureCUDADeviceGuardSet", int
)()  # or, with no GPU, torch 2.11 crashes for another reason
fast = torch.compile(lambda x, scales: x * scales[2], backend="eager", dynamic=False)
for number in range(3):
    thread = threading.Thread(target=fast, args=(torch.ones(4), [1, 2]), name=f"drafter-{number}")
    thread.start()
    thread.join(60)
