"""A warnings filter that one thread adds while another compiles must still be there afterwards."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

pending = [lambda: warnings.filterwarnings("error", "overflow")]


@torch.compiler.allow_in_graph
def pause(x):  # AOTAutograd runs this inside warnings.catch_warnings()
    if isinstance(x, FunctionalTensor) and pending:
        ThreadPoolExecutor(1).submit(pending.pop()).result(30)
    return x + 1


torch.compile(lambda x: pause(x), backend="aot_eager")(torch.ones(1))
assert not pending
assert any(text and text.pattern == "overflow" for _, text, *_ in warnings.filters), "the filter is gone"
