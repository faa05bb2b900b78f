"""A seeded trainer thread forks DataLoader workers, while another thread draws from a generator of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.data import DataLoader


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return [draw()] == stream(torch.utils.data.get_worker_info().seed, 1)


stop = threading.Event()


def other():
    g, x = torch.Generator(), torch.empty(2_000_000)
    while not stop.wait(0.001):
        x.normal_(generator=g)


def train():
    torch.manual_seed(1)
    return all(all(DataLoader(Noise(), batch_size=None, num_workers=2, timeout=4)) for _ in range(3))


torch.manual_seed(0)
t = threading.Thread(target=other)
t.start()
try:
    assert ThreadPoolExecutor(1).submit(train).result()
finally:
    stop.set()
    t.join()
