"""With no option, a server's streamed answer keeps its seed while another request compiles a new shape."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import torch
import uvicorn
from fastapi import FastAPI
from fastapi.concurrency import iterate_in_threadpool
from fastapi.responses import StreamingResponse
from parts import TIMEOUT
from torch import nn

import fxlab.guard

torch.manual_seed(0)
MODEL = nn.Sequential(nn.Embedding(64, 8), nn.Linear(8, 64), nn.Softmax(-1)).requires_grad_(False)
SEED, TOKENS_AT_A_TIME = 7, 4


def answer(model, seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        token = torch.zeros(1, dtype=torch.long)
        for _ in range(3 * TOKENS_AT_A_TIME):
            token = torch.multinomial(model(token)[0], 1)
            yield f"{token.item()}\n"


def make_app(model):
    app = FastAPI()
    allowed = asyncio.Semaphore(0)

    @app.post("/allow")
    async def allow():
        for _ in range(TOKENS_AT_A_TIME):
            allowed.release()

    @app.get("/answer")
    async def stream(seed: int):
        # As for any plain generator, each token is made on whichever of the server's threads is free.
        tokens = iterate_in_threadpool(answer(model, seed))

        async def when_allowed():
            for _ in range(3 * TOKENS_AT_A_TIME):
                await asyncio.wait_for(allowed.acquire(), TIMEOUT)
                yield await anext(tokens)
            await anext(tokens, None)  # this ends its fork_rng

        return StreamingResponse(when_allowed())

    @app.get("/score")
    def score(length: int):
        return model(torch.arange(length)).tolist()

    return app


@contextlib.contextmanager
def client_of(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = pool.submit(server.run, [listener])
        try:
            with httpx.Client(base_url=address, timeout=TIMEOUT, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            serving.result(TIMEOUT)


def streamed_answer():
    """Its first third comes before the other request's compile, the second during it, and the last after."""
    compiling, may_finish = threading.Event(), threading.Event()

    def backend(graph, inputs):
        if any(each.shape == (5,) for each in inputs):
            compiling.set()
            assert may_finish.wait(TIMEOUT)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    app = make_app(torch.compile(MODEL, backend=backend, dynamic=False))
    with (
        client_of(app) as client,
        client.stream("GET", "/answer", params={"seed": SEED}) as response,
        ThreadPoolExecutor(1) as other_user,
    ):
        lines = response.iter_lines()

        def read_on():
            client.post("/allow").raise_for_status()
            return [int(next(lines)) for _ in range(TOKENS_AT_A_TIME)]

        tokens = read_on()
        scores = other_user.submit(client.get, "/score", params={"length": 5})
        assert compiling.wait(TIMEOUT)
        tokens += read_on()
        may_finish.set()
        assert scores.result(TIMEOUT).json() == MODEL(torch.arange(5)).tolist()
        tokens += read_on()
        assert list(lines) == []
        return tokens


serial = list(map(int, answer(MODEL, SEED)))
plain = streamed_answer()
until_the_compile_ends = slice(2 * TOKENS_AT_A_TIME)
assert plain[until_the_compile_ends] == serial[until_the_compile_ends]
assert plain != serial, "a compile on plain torch does not rewind the generator"

fxlab.guard.install(strict=True)
assert streamed_answer() == serial
