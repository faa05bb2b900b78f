"""One thread divides an integer by zero, and it alone must raise. Pass --cpp-wrapper to use that wrapper."""

import sys
import threading

import torch

divide = torch.compile(
    lambda a, b: a // b, dynamic=False, options={"cpp_wrapper": "--cpp-wrapper" in sys.argv}
)
a = torch.arange(200_000)
divisors = {"good": torch.ones_like(a), "bad": torch.ones_like(a).index_fill(0, torch.tensor(100_000), 0)}
raised, ready = dict.fromkeys(divisors, 0), threading.Barrier(2)
divide(a, divisors["good"])


def serve(name):
    ready.wait(20)
    for _ in range(1500):
        try:
            divide(a, divisors[name])
        except RuntimeError:
            raised[name] += 1


threads = [threading.Thread(target=serve, args=(name,)) for name in divisors]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
assert raised == {"good": 0, "bad": 1500}, raised
