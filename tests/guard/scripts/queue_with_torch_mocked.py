"""The standard library's queue works while a test has mocked part of torch."""

import queue
from unittest import mock

with mock.patch("torch.nn.Module"):
    items = queue.Queue()
    items.put(1)
    assert items.get() == 1
