"""The process exits cleanly while a daemon thread is in a compiled kernel."""

import threading

import torch

fast = torch.compile(lambda x: x.sin().cos().exp(), dynamic=False)
x, running = torch.ones(2_000_000), threading.Event()
fast(x)


def serve():
    while True:
        fast(x)
        running.set()


threading.Thread(target=serve, daemon=True).start()
running.wait()
