"""A thread can hand its locals() to a pool while another thread is in a symbolic trace."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

inside, go, pool = threading.Event(), threading.Event(), ThreadPoolExecutor(1)


def traced(x):
    inside.set()
    go.wait(20)
    return x + 1


def log_settings(rate=0.1, steps=5):
    for name, value in locals().items():
        pool.submit(print, name, value)


tracer = threading.Thread(target=torch.fx.symbolic_trace, args=(traced,))
tracer.start()
inside.wait(20)
try:
    log_settings()
finally:
    go.set()
    tracer.join()
