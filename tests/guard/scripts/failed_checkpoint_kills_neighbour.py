"""On 2.11, the collector frees one thread's failed checkpoint on another thread, which then dies."""

import gc
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.checkpoint import checkpoint


def out_of_memory(x):
    raise torch.OutOfMemoryError("pretend")


def skip_a_batch():
    try:
        checkpoint(out_of_memory, torch.ones(2, requires_grad=True), use_reentrant=False)
    except torch.OutOfMemoryError as error:
        last_error = error  # noqa: F841 - a cycle, which only the collector frees


def block(x):
    gc.collect()  # only fixes the moment
    return x.sin()


gc.disable()
ThreadPoolExecutor(1).submit(skip_a_batch).result(60)
checkpoint(block, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()
