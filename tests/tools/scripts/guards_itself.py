"""A job that installs the guard itself. Its argument says how: whole, narrowed, or forgotten."""

import sys
import threading
import time

import torch

if sys.argv[1] != "forgotten":
    import fxlab.guard

    fxlab.guard.install(skip=["tracing_flag"] if sys.argv[1] == "narrowed" else [])

step, done = torch.compile(lambda x: x.sin() + 1, backend="aot_eager", dynamic=False), threading.Event()
step(torch.ones(2))


def serve():
    while not done.is_set():
        step(torch.ones(2))
        time.sleep(0.01)


threading.Thread(target=serve).start()
step(torch.ones(3))
done.set()
