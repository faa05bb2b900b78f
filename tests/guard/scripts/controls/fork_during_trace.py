"""In a child forked during another thread's trace, a new thread can call a module."""

import os
import sys
import threading

import torch

inside, go, module = threading.Event(), threading.Event(), torch.nn.Linear(1, 1)


def traced(x):
    inside.set()
    go.wait(20)
    return x + 1


tracer = threading.Thread(target=torch.fx.symbolic_trace, args=(traced,))
tracer.start()
inside.wait(20)
if not (child := os.fork()):
    results = []
    worker = threading.Thread(target=lambda: results.append(module(torch.ones(1))))
    worker.start()  # it is given the identifier of the tracer, which the child does not have
    worker.join()
    os._exit(not results)
go.set()
tracer.join()
sys.exit(os.waitpid(child, 0)[1] != 0)
