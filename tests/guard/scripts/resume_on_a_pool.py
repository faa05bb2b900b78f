"""The main thread saves and restores the generator, and one worker trains. A resumed run must not replay."""

from concurrent.futures import ThreadPoolExecutor

import torch


def step():
    return torch.nn.functional.dropout(torch.ones(32)).tolist()


torch.manual_seed(0)
with ThreadPoolExecutor(1) as pool:
    pool.submit(step).result()
    saved = torch.get_rng_state()
    second = pool.submit(step).result()

torch.manual_seed(0)
torch.set_rng_state(saved)
with ThreadPoolExecutor(1) as pool:
    assert pool.submit(step).result() == second
