"""Six threads call one compiled model with three shapes. Nothing is forced, so run it many times."""

from concurrent.futures import ThreadPoolExecutor

import torch

getattr(torch._C, "_ensureCUDADeviceGuardSet", int)()
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
fast = torch.compile(lambda x: model(x), backend="aot_eager", dynamic=False)


def work():
    for rows in (2, 3, 4):
        for _ in range(50):
            x = torch.ones(rows, 4)
            assert torch.allclose(fast(x), model(x))


pool = ThreadPoolExecutor(6)
for call in [pool.submit(work) for _ in range(6)]:
    call.result(120)
