from concurrent.futures import ThreadPoolExecutor

import torch
import torch._dynamo
import torch._inductor.compile_fx

from fxlab import guard

from .helpers import WAIT, compiled, parked


def case_a_reused_graph_is_one_whose_guards_pass():
    guard.install()
    fast = compiled(lambda x, n: x * n, dynamic=False)
    with parked(lambda: fast(torch.ones(2), 2)):
        futures = [ThreadPoolExecutor(1).submit(fast, torch.ones(2), n) for n in (2, 3)]
    assert [future.result(WAIT).tolist() for future in futures] == [[2, 2], [3, 3]]
