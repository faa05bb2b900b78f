"""Flash attention stays off for good after two threads' sdpa_kernel blocks overlap.

Expected: once both blocks have ended, the backends are as they were.

Got: only the math backend is on, for the whole process.

Cause: each block saves the process-wide switches, and restores them at its end. The second block saved the
first one's choice, and ends last.

Fix: let `sdpa_kernel` set a thread-local override of those switches.
"""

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
