"""Process.terminate() ends a child that is inside one long torch operation (fails under `exec --watch`)."""

import multiprocessing
import sys
import time

import torch


def work(ready):
    matrix = torch.ones(4000, 4000, dtype=torch.float64)
    ready.set()
    torch.linalg.matrix_power(matrix, 2**20)


def cpu_ticks(process):
    with open(f"/proc/{process.pid}/stat") as stat:
        return int(stat.read().rpartition(")")[2].split()[11])


ready = multiprocessing.Event()
child = multiprocessing.get_context("fork").Process(target=work, args=(ready,))
child.start()
ready.wait(30)
deadline, began = time.monotonic() + 30, cpu_ticks(child)
while cpu_ticks(child) < began + 10 and time.monotonic() < deadline:  # only the power takes that long
    time.sleep(0.01)
child.terminate()
child.join(3)
survived = child.is_alive()
child.kill()
sys.exit(survived)
