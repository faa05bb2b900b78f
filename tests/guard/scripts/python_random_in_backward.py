"""Tracing a custom op's backward draws from Python's generator. Torch undoes that, idle thread or not."""

import random
import threading

import torch

threading.Thread(target=threading.Event().wait, daemon=True).start()


@torch.library.custom_op("demo::stochastic_round", mutates_args=())
def stochastic_round(x: torch.Tensor, seed: int) -> torch.Tensor:
    return (x + torch.rand(x.shape, generator=torch.Generator().manual_seed(seed))).floor()


stochastic_round.register_fake(lambda x, seed: torch.empty_like(x))
stochastic_round.register_autograd(lambda ctx, grad: (stochastic_round(grad, random.randrange(2**31)), None))
fast = torch.compile(lambda x: stochastic_round(x, 1).sum(), backend="aot_eager")
random.seed(0)
fast(torch.ones(4, requires_grad=True)).backward()
assert random.random() == random.Random(0).random()
