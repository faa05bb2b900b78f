"""The process exits cleanly while a daemon thread is in a compiled kernel.

The kernel works in place. Freeing a tensor also releases the GIL, and plain torch aborts an exit that meets that.
"""

import threading

import torch


@torch.compile(dynamic=False)
def update(x):
    x.sin_().cos_().exp_()


x, running = torch.ones(2_000_000), threading.Event()
update(x)


def serve():
    while True:
        update(x)
        running.set()


threading.Thread(target=serve, daemon=True).start()
assert running.wait(60)
