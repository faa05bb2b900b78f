"""Each model sets the matmul precision around its forward pass. Two overlap, and leave it at "high"."""

import threading
import time

import torch

square = torch.compile(lambda x: x @ x, backend="eager")
square(torch.eye(2))
first_in, second_in, first_out = (threading.Event() for _ in range(3))


def first():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    first_in.set()
    second_in.wait(30)
    square(torch.eye(3))
    torch.set_float32_matmul_precision(before)
    first_out.set()


threading.Thread(target=first).start()
first_in.wait(30)
before = torch.get_float32_matmul_precision()
torch.set_float32_matmul_precision("high")
second_in.set()
while not first_out.is_set():
    torch.eye(3) @ torch.eye(3)
    time.sleep(0.01)
torch.set_float32_matmul_precision(before)
