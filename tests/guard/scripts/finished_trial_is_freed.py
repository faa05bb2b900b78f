"""A thread that compiled, ended and was dropped must not keep its data alive."""

import gc
import threading
import weakref

import torch

step = torch.compile(lambda x: x.sin().sum(), backend="eager")
step(torch.ones(1, 1, 1))


class Trial(threading.Thread):
    def run(self):
        step(self.data[:8].clone())


trial = Trial()
trial.data = torch.zeros(1000)
trial.start()
trial.join()
data = weakref.ref(trial.data)
del trial
gc.collect()
assert data() is None
