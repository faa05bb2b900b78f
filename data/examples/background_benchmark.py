"""Time a server's requests while it meets a new shape, for each way of compiling that shape.

    fxlab exec background_benchmark.py [ROUNDS]

One thread sends a warm request every 2 ms. The servers take turns, in a new order each round. Each compiles
a transformer layer with Inductor and torch's default `dynamic`. The graph caches are off, but C++ is reused.
"""

import contextlib
import gc
import random
import statistics
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import background_compile as recipe
import torch
from torch._inductor import compile_fx
from torch._inductor.compile_fx_async import _AsyncFxCompile

PAUSE_SECONDS, IDLE_SECONDS, WAIT_SECONDS = 0.002, 0.4, 300
layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0).requires_grad_(False)
old_shape, new_shape = torch.ones(16, 1, 64), torch.ones(24, 1, 64)


def model(x):
    return layer(x)


@contextlib.contextmanager
def switching_every(seconds):
    sys.setswitchinterval(seconds)
    yield
    sys.setswitchinterval(0.005)


def in_a_subprocess():
    """As TORCHINDUCTOR_FX_COMPILE_MODE=async+subprocess does, which torch reads only at import."""
    mode = compile_fx.FxCompileMode.SUBPROCESS
    return mock.patch.multiple(compile_fx, fx_compile_mode=mode, fx_compile_async=True)


# By name: how the server wraps the model, and what is in force while it meets the new shape.
SERVERS = {
    "the caller compiles": (torch.compile, []),
    "the caller compiles, 20 µs": (torch.compile, [lambda: switching_every(20e-6)]),
    "async+subprocess": (torch.compile, [in_a_subprocess]),
    "background, 5 ms": (
        recipe.compile_in_background,
        [lambda: mock.patch.object(recipe, "SWITCH_SECONDS", 0.005)],
    ),
    "background, 20 µs": (recipe.compile_in_background, []),
}


def wait_for_the_graph(serve, x):
    deadline = time.monotonic() + WAIT_SECONDS
    while (
        recipe.jobs.unfinished_tasks or _AsyncFxCompile._stat_bg_started > _AsyncFxCompile._stat_bg_finished
    ):
        if time.monotonic() > deadline:
            raise TimeoutError("the graph was never ready")
        time.sleep(0.01)
        if not recipe.jobs.unfinished_tasks:
            serve(x)  # torch's own mode swaps the graph in only at a call


@contextlib.contextmanager
def warm_requests(serve, into):
    """A request's time runs from when it is due, so it includes the wait for the GIL."""

    def send():
        while not stop.is_set():
            due = time.perf_counter() + PAUSE_SECONDS
            time.sleep(PAUSE_SECONDS)
            serve(old_shape)
            into.append(1000 * (time.perf_counter() - due))

    stop = threading.Event()
    with ThreadPoolExecutor(1) as client:
        sending = client.submit(send)
        try:
            yield
        finally:
            stop.set()
        sending.result(WAIT_SECONDS)


def one_round(name, times):
    wrap, settings = SERVERS[name]
    torch.compiler.reset()
    serve = wrap(model)
    serve(old_shape)
    wait_for_the_graph(serve, old_shape)
    with warm_requests(serve, times["idle"]):
        time.sleep(IDLE_SECONDS)
    with contextlib.ExitStack() as stack, warm_requests(serve, times["warm"]):
        for setting in settings:
            stack.enter_context(setting())
        start = time.perf_counter()
        serve(new_shape)
        times["new"].append(1000 * (time.perf_counter() - start))
        wait_for_the_graph(serve, new_shape)
        times["ready"].append(1000 * (time.perf_counter() - start))


def percentile(values, n):
    return statistics.quantiles(values, n=100, method="inclusive")[n - 1]


def measure(rounds):
    """Return a row for each server, in milliseconds."""
    torch.set_num_threads(1)
    torch._inductor.config.fx_graph_cache = False
    gc.unfreeze()  # as in an ordinary process, whatever started this one
    for name in ("the caller compiles", "async+subprocess"):  # builds the C++, and starts the subprocess
        one_round(name, defaultdict(list))
    times = {name: defaultdict(list) for name in SERVERS}
    for number in range(rounds):
        for name in random.Random(number).sample(list(SERVERS), len(SERVERS)):
            one_round(name, times[name])
    return [
        {
            "server": name,
            "new shape": statistics.median(found["new"]),
            "idle p99": percentile(found["idle"], 99),
            "warm p50": percentile(found["warm"], 50),
            "warm p99": percentile(found["warm"], 99),
            "warm max": max(found["warm"]),
            "graph ready": statistics.median(found["ready"]),
            "warm requests": len(found["warm"]),
        }
        for name, found in times.items()
    ]


if __name__ == "__main__":
    for row in measure(int(sys.argv[1]) if sys.argv[1:] else 10):
        print(row.pop("server"), {key: round(value, 1) for key, value in row.items()})
