"""A worker can import torch after the main thread has returned."""

import concurrent.futures.thread  # noqa: F401 - torch needs it, and it cannot be imported that late
import os
import threading


def work():
    threading.main_thread().join(60)
    try:
        import torch

        os._exit(torch.ones(1).item() != 1)
    finally:
        os._exit(1)


threading.Thread(target=work).start()
