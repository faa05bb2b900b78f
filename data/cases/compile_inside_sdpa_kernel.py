"""A graph that is compiled during another thread's sdpa_kernel block keeps that block's backend for good.

Expected: once the block has ended, the compiled function uses flash attention, as an eager call does.

Got: it goes on using the math backend.

Cause: the block sets process-wide switches. The compile reads them to choose a kernel, and dynamo has no
guard for them.

Fix: let `sdpa_kernel` set a thread-local override of those switches, and guard on it.
"""

import threading

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

inside, leave, graphs = threading.Event(), threading.Event(), []


def other_model():
    with sdpa_kernel(SDPBackend.MATH):
        inside.set()
        leave.wait(60)


def keep(graph, inputs):
    graphs.append(graph.code)
    return graph.forward


attend = torch.compile(
    lambda q: scaled_dot_product_attention(q, q, q), backend=aot_autograd(fw_compiler=keep)
)
q = torch.ones(1, 2, 16, 8)
thread = threading.Thread(target=other_model)
thread.start()
inside.wait(60)
attend(q)
leave.set()
thread.join(60)
attend(q)  # alone now, with every backend allowed again
assert "flash_attention" in graphs[-1], "the graph keeps math attention"
