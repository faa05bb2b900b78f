"""FastAPI: main seeded at start; a sync dependency seeds on anyio's pool, and the async endpoint draws."""

import anyio
import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


async def main():
    torch.manual_seed(0)
    await anyio.to_thread.run_sync(torch.manual_seed, 4)
    assert [draw()] == stream(4, 1)


anyio.run(main)
