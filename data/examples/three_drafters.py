"""The incident in miniature: three threads share one compiled flex_attention, and lengths vary.

Nothing here is forced, and nothing uses fxlab. On torch 2.11 a thread almost always dies, unless Inductor's
cache is warm: to see it again, point TORCHINDUCTOR_CACHE_DIR at an empty folder.

    fxlab exec --watch --no-guard three_drafters.py [BACKEND]
"""

import sys
import threading
import time

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

LENGTHS = (128, 256, 384)
# Torch 2.11's CUDA build, with no GPU, has another thread bug that would strike first.
getattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)()
attend = torch.compile(flex_attention, backend=sys.argv[1] if sys.argv[1:] else "inductor", dynamic=False)
finished = []


def causal(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    return key <= query


def draft(steps_per_length: int) -> None:
    for length in LENGTHS:
        q, k, v = (torch.randn(1, 2, length, 16) for _ in range(3))
        mask = create_block_mask(causal, None, None, length, length, device="cpu")
        for _ in range(steps_per_length):
            attend(q, k, v, block_mask=mask)
            time.sleep(0.002)  # the rest of the training step
    finished.append(threading.current_thread().name)


threads = [threading.Thread(target=draft, args=(1 + 200 * n,), name=f"drafter-{n}") for n in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join(600)
print(f"{len(finished)} of {len(threads)} drafters finished")
sys.exit(0 if len(finished) == len(threads) else 1)
