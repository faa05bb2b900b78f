"""A serving thread branches on is_compiling() while the main thread compiles."""

import threading

import torch

layer, stop = torch.nn.Linear(2, 2), threading.Event()


def serve():
    while not stop.wait(0.01):
        x = layer(torch.ones(2))
        if not torch.compiler.is_compiling():
            x.clamp_(0, 1)


server = threading.Thread(target=serve)
server.start()
torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
stop.set()
server.join()
