"""After a joined evaluator that seeds, main saves and restores, and a loader thread draws."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch


def draw():
    return torch.rand(1).item()


def on_thread(f):
    t = threading.Thread(target=f)
    t.start()
    t.join()


torch.manual_seed(0)
on_thread(lambda: (torch.manual_seed(1), draw()))
pool = ThreadPoolExecutor(1)


def epoch():
    return [pool.submit(draw).result(), draw()]


state = torch.get_rng_state()
first = epoch()
torch.set_rng_state(state.clone())
assert epoch() == first
