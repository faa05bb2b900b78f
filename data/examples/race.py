import queue
import threading

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

is_tracing, called = queue.SimpleQueue(), threading.Event()
warm = torch.compile(lambda x: x + 1, backend="eager")
warm(torch.ones(2))


@torch.compiler.allow_in_graph
def gate(x):
    if get_proxy_mode():  # the compile below has reached its FX trace
        is_tracing.put(True)
        called.wait(10)
    return x.sin()


def bystander():
    try:
        if is_tracing.get(timeout=60):
            print("the bystander's call returned", warm(torch.ones(2)))
        else:
            print("n/a: the compile never reached the gate")
    finally:
        called.set()


(thread := threading.Thread(target=bystander, name="bystander")).start()
try:
    torch.compile(lambda x: gate(x), backend="aot_eager")(torch.ones(2))
finally:
    is_tracing.put(False)
    thread.join(60)
