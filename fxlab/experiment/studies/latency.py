"""How long a warm call takes, on an idle process and beside another thread's Inductor compile."""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ..dflash.process_setup import configure_process
from ..dflash.settings import Settings
from ..harness.child import set_up

PAUSE_SECONDS, IDLE_SECONDS, WAIT_SECONDS = 0.002, 0.3, 300


def perform(remedy: str, compile_mode: str, cache_folder: str, rounds: int) -> dict[str, Any]:
    """A request's time runs from when it is due, so it includes the wait for the GIL."""
    configure_process(Settings(compile_mode=compile_mode), cache_folder)
    chosen = set_up(remedy)
    chosen.enter_thread()
    torch._inductor.config.fx_graph_cache = False  # or only the first round would compile
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0).requires_grad_(False)
    warm, x = torch.compile(lambda x: layer(x), backend="aot_eager"), torch.ones(16, 1, 64)
    # Each new `number` compiles the same graph again. Its C++ is reused, so no round waits idly for g++.
    cold = torch.compile(lambda x, number: layer(x) + 1 if number >= 0 else x, dynamic=False)
    torch._dynamo.config.recompile_limit = rounds + 1
    warm(x)
    times: dict[str, list[float]] = {"idle": [], "beside a compile": []}

    def serve(into: list[float], stop: threading.Event) -> None:
        chosen.enter_thread()
        while not stop.is_set():
            due = time.perf_counter() + PAUSE_SECONDS
            time.sleep(PAUSE_SECONDS)
            warm(x)
            into.append(1000 * (time.perf_counter() - due))

    cold(x, rounds)  # the first compile also imports much of Inductor, and builds the C++
    with ThreadPoolExecutor(1) as server:
        for number in range(rounds):
            for state, into in times.items():
                serving = server.submit(serve, into, stop := threading.Event())
                try:
                    time.sleep(IDLE_SECONDS) if state == "idle" else cold(x, number)
                finally:
                    stop.set()
                serving.result(WAIT_SECONDS)
    cuts = {state: statistics.quantiles(found, n=100, method="inclusive") for state, found in times.items()}
    return {
        "rows": [
            {
                "state": state,
                "calls": len(times[state]),
                "p50_ms": round(cut[49], 2),
                "p99_ms": round(cut[98], 2),
            }
            for state, cut in cuts.items()
        ]
    }
