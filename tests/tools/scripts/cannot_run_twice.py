"""A correct threaded job, which fails on a second run because its output folder exists."""

import os
import queue
import threading

import torch

batches, step = queue.Queue(2), torch.compile(lambda x: (x * 2).sin(), backend="aot_eager")
threading.Thread(target=lambda: [batches.put(torch.ones(4) * n) for n in range(30)], daemon=True).start()
trainer = threading.Thread(target=lambda: [step(batches.get()) for _ in range(30)])
trainer.start()
trainer.join()
os.makedirs("run3")
