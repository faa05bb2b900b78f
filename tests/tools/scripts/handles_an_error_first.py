"""A pool's task raises an error that the job handles. Many events later, a trace meets another thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

pool = ThreadPoolExecutor(1)
assert pool.submit(open, "optional-settings.toml").exception(60)  # the defaults will do
fast = torch.compile(lambda x: x.sin(), backend="eager")
fast(torch.ones(1))
pool.shutdown()
for _ in range(12):
    torch.fx.symbolic_trace(torch.nn.ReLU())


def traced(x):
    server = threading.Thread(target=fast, args=(torch.ones(1),))
    server.start()
    server.join(60)


torch.fx.symbolic_trace(traced)
