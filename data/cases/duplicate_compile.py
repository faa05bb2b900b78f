"""Threads that meet a shape together each compile it, and the duplicates use up the recompile limit.

Expected: two threads that meet six shapes need six graphs, which is under the limit of 8.

Got: each shape is compiled twice, and the last two run in eager mode, after one logged warning. The
duplicates count towards `accumulated_recompile_limit` too.

Cause: dynamo looks in its cache before it waits for `compile_lock`, and not again after.

Fix: once the lock is held, check the guards of any entry that was added during the wait, and use it if they
pass.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo import trace_rules

both_missed, check = threading.Barrier(2), trace_rules.check


def check_together(code, *args, **kwargs):  # dynamo calls this after a cache miss, and before its lock
    if code is is_compiled.__code__:
        both_missed.wait(60)
    return check(code, *args, **kwargs)


def is_compiled(x):
    return x + torch.compiler.is_dynamo_compiling()


trace_rules.check = check_together
fast, pool = torch.compile(is_compiled, backend="eager", dynamic=False), ThreadPoolExecutor(2)
for length in range(2, 8):
    answers = list(pool.map(fast, [torch.zeros(length)] * 2, timeout=60))
    assert all(answer.all() for answer in answers), f"shape number {length - 1} ran in eager mode"
