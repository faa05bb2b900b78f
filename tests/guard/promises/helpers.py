import asyncio
import json
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
import torch._dynamo
import torch._inductor.compile_fx
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxlab.experiment.harness import gates

WAIT = 60


def in_thread(function, *args):
    return ThreadPoolExecutor(1).submit(function, *args).result(WAIT)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **options)


@contextmanager
def parked(activity):
    """Hold another thread inside the next Tracer.trace that activity() reaches."""
    inside, leave = threading.Event(), threading.Event()

    def holder():
        gates.in_next_trace(lambda: (inside.set(), leave.wait(WAIT)))
        return activity()

    future = ThreadPoolExecutor(1).submit(holder)
    assert inside.wait(WAIT), future.result(0)
    try:
        yield future
    finally:
        leave.set()
        future.result(WAIT)


def a_compile():
    return compiled(lambda x: x.cos() + 1)(torch.ones(3))


HOLDERS = {
    "compile": lambda inside: compiled(lambda x: x * 3, lambda graph, _: (inside(), graph)[1])(torch.ones(1)),
    "symbolic_trace": lambda inside: fx.symbolic_trace(lambda x: (inside(), x)[1]),
    "make_fx": lambda inside: make_fx(lambda x: (inside(), x)[1])(torch.ones(1)),
}


@contextmanager
def busy_company():
    """Threads that run all the time, and never draw."""
    stop = threading.Event()

    async def tick():
        while not stop.is_set():
            await asyncio.sleep(0.001)

    def beat():
        while not stop.wait(0.001):
            json.dumps({"alive": time.time()})

    company = [ThreadPoolExecutor(1).submit(job) for job in (lambda: asyncio.run(tick()), beat)]
    try:
        yield
    finally:
        stop.set()
        for future in company:
            future.result(WAIT)


@contextmanager
def raises(kind, text):
    """The other interpreters have no pytest."""
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def run_thread(function):
    """On a new thread, which has ended by the time that this returns."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(WAIT)


@contextmanager
def guards_warnings():
    """A list that, after the block, holds the text of each warning that the guard gave."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += [str(each.message) for each in caught if str(each.message).startswith("fxlab.guard")]
