"""A compile returns even if another thread changes the default dtype during each of its traces."""

import threading

import torch


def flip():
    torch.set_default_dtype(torch.float64 if torch.get_default_dtype() is torch.float32 else torch.float32)


def backend(graph, inputs):
    loader = threading.Thread(target=flip)
    loader.start()
    loader.join(20)
    return graph


assert torch.compile(lambda x: x + 1, backend=backend)(torch.tensor(1)) == 2
