"""A warnings filter is lost, if it is added while another thread compiles.

Expected: the filter is still there after the compile.

Got: it is gone, so a warning that was meant to be an error is only a warning again.

Cause: AOTAutograd traces inside `warnings.catch_warnings`, which puts back the process-wide filters that it
found.

Fix: it is there to hide the warning of `detect_anomaly`. Turn that mode on by a call that does not warn, and
drop `catch_warnings`.
"""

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
