"""Lightning's isolate_rng, on a long-lived worker and on main, leaves the run's stream alone."""

import contextlib
import queue
import threading

import torch


def stream(seed, n):
    g = torch.Generator().manual_seed(seed)
    return [torch.rand(1, generator=g).item() for _ in range(n)]


def draw():
    return torch.rand(1).item()


jobs, done = queue.Queue(), queue.Queue()
threading.Thread(target=lambda: [done.put(f()) for f in iter(jobs.get, None)], daemon=True).start()


def ask(f):
    jobs.put(f)
    return done.get()


@contextlib.contextmanager
def isolate_rng():
    state = torch.get_rng_state()
    yield
    torch.set_rng_state(state)


def sanity(sample=draw):
    with isolate_rng():
        torch.manual_seed(9)
        return [sample()]


torch.manual_seed(0)
out = [draw()]
assert ask(sanity) == stream(9, 1)
out += [draw(), ask(draw)]
assert sanity(lambda: ask(draw)) == stream(9, 1)
assert out + [ask(draw), draw()] == stream(0, 5)
