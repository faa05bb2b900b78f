"""One thread can import torch while another imports torch._dynamo."""

import importlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

begun = threading.Event()


class Notice:
    def find_spec(self, name, path=None, target=None):
        if name == "torch._C":
            begun.set()


sys.meta_path.insert(0, Notice())
with ThreadPoolExecutor(2) as pool:
    first = pool.submit(importlib.import_module, "torch")
    begun.wait(60)
    second = pool.submit(importlib.import_module, "torch._dynamo")
    first.result(), second.result()
