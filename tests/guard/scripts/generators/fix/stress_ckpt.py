"""Unseeded trainers checkpoint dropout at the same time, in every form. Each gradient must match its forward."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint


def twice(x):
    return dropout(dropout(x, 0.2), 0.2)


def nested(x):
    return dropout(checkpoint(twice, x, use_reentrant=False), 0.2)


FORMS = {
    "eager": lambda x: checkpoint(twice, x, use_reentrant=False),
    "reentrant": lambda x: checkpoint(twice, x, use_reentrant=True),
    "nested": lambda x: checkpoint(nested, x, use_reentrant=False),
    "compiled": torch.compile(lambda x: checkpoint(twice, x, use_reentrant=False), backend="aot_eager"),
}
FORMS["compiled"](torch.ones(20000, requires_grad=True)).sum().backward()


def train(form):
    wrong = 0
    for _ in range(200):
        x = torch.ones(20000, requires_grad=True)
        y = FORMS[form](x)
        y.sum().backward()
        wrong += not torch.allclose(x.grad, y)
    return wrong


with ThreadPoolExecutor(4) as pool:
    wrong = dict(zip(FORMS, pool.map(train, FORMS), strict=True))
assert not any(wrong.values()), wrong
