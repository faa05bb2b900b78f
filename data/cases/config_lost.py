"""A recompile limit that is raised on the main thread does not reach a worker.

Expected: the worker has the limit of 40, and compiles all twelve shapes, as it does on torch 2.11.

Got: it has the default of 8, and the other shapes run in eager mode, after one logged warning. With
`fullgraph=True` they raise.

Cause: from torch 2.12, every config value that is set lives in a `ContextVar`, and a new thread starts with
an empty context.

Fix: let a plain assignment set the value for the whole process, and keep only `config.patch` thread-local.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch._dynamo

torch._dynamo.config.recompile_limit = 40


@torch.compile(backend="eager", dynamic=False)
def is_compiled(x):
    return x + torch.compiler.is_dynamo_compiling()


def count_compiled_shapes():
    return sum(is_compiled(torch.zeros(length))[0].item() for length in range(2, 14))


count = ThreadPoolExecutor(1).submit(count_compiled_shapes).result(60)
assert count == 12, f"only {count:.0f} of 12 shapes ran compiled"
