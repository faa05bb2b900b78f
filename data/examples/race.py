import threading

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

tracing, called = threading.Event(), threading.Event()
warm = torch.compile(lambda x: x + 1, backend="eager")
warm(torch.ones(2))


@torch.compiler.allow_in_graph
def gate(x):
    if get_proxy_mode():  # the compile below has reached its FX trace
        tracing.set()
        called.wait(60)
    return x.sin()


def bystander():
    try:
        assert tracing.wait(60)
        print("the warm call returned", warm(torch.ones(2)))
    finally:
        called.set()


(thread := threading.Thread(target=bystander, name="bystander")).start()
torch.compile(lambda x: gate(x), backend="aot_eager")(torch.ones(2))
thread.join(60)
