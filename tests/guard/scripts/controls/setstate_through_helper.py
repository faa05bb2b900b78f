"""random.setstate restores the state when it and getstate are called through one helper."""

import random

import torch  # noqa: F401


def call(function, *args):
    return function(*args)


generator = random.Random(0)
state = call(generator.getstate)
first = generator.random()
call(generator.setstate, state)
assert generator.random() == first, "setstate did nothing"
