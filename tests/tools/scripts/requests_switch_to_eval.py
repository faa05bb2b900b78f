"""A request calls eval() on a shared model during a compile (after NeMo 15771)."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

compiling, switched = threading.Event(), threading.Event()


def backend(graph, inputs):
    compiling.set()
    switched.wait(20)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(0.5))
fast, x = torch.compile(net, backend=backend), torch.ones(64)


def request():
    compiling.wait(120)
    net.eval()
    switched.set()
    return net(x)


with ThreadPoolExecutor(1) as pool:
    pool.submit(request)
    fast(x)
answer = fast(x)  # no other thread is left
print("training:", net.training, "zeros:", int((answer == 0).sum()))
