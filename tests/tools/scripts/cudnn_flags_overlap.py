"""Two threads' cudnn.flags blocks overlap, and leave cuDNN's settings changed (after pytorch 190285)."""

import threading

import torch
from torch.backends import cudnn

first_in, second_in, first_out = (threading.Event() for _ in range(3))
conv = torch.nn.Conv1d(1, 1, 1)


def request(before, entered, leave, left):
    if before:
        before.wait(20)
    with cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        entered.set()
        conv(torch.ones(1, 1, 4))
        leave.wait(20)
    if left:
        left.set()


found = cudnn.deterministic, cudnn.allow_tf32
plans = (None, first_in, second_in, first_out), (first_in, second_in, first_out, None)
threads = [threading.Thread(target=request, args=plan) for plan in plans]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
left = cudnn.deterministic, cudnn.allow_tf32
print(found, left)
