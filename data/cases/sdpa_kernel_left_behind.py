"""Two threads whose sdpa_kernel blocks overlap must leave the attention backends as they were."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

inside, leave = threading.Event(), threading.Event()


def second():
    with sdpa_kernel(SDPBackend.MATH):
        inside.set()
        assert leave.wait(60)


with sdpa_kernel(SDPBackend.MATH):
    other = ThreadPoolExecutor(1).submit(second)
    assert inside.wait(60)
leave.set()
other.result(60)
assert torch.backends.cuda.flash_sdp_enabled(), "flash attention is now off for the whole process"
