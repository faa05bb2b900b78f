"""Gradio/Starlette: a generator seeds, and each next() is a job on anyio's pool, not always on one thread."""

import threading

import anyio
import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


def generate(seed):
    torch.manual_seed(seed)
    while True:
        yield draw()


async def main():
    torch.manual_seed(0)
    g = generate(7)
    run = anyio.to_thread.run_sync
    out, busy = [await run(next, g), await run(next, g)], threading.Event()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run, busy.wait)
        await anyio.sleep(0.05)  # some other request takes that thread
        out.append(await run(next, g))
        busy.set()
    assert out == stream(7, 3)


anyio.run(main)
