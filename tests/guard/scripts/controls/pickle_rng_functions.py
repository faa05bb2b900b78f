"""One thread: torch's and random's state getters can be sent to a process pool, that is, pickled."""

import pickle
import random

import torch

failed = []
for function in (torch.get_rng_state, torch.set_rng_state, torch.cuda.get_rng_state, random.getstate):
    try:
        pickle.dumps(function)
    except pickle.PicklingError:
        failed.append(function.__qualname__)
assert not failed, failed
