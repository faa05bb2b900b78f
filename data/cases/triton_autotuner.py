"""An autotuned Triton kernel raises, if another thread launches it while it is being tuned.

Expected: both launches give the right values. The kernel here is a stand-in, so no GPU is needed; the
autotuner is Triton's own.

Got: `TypeError: 'NoneType' object is not a mapping`.

Cause: `Autotuner.run` keeps the call's arguments in `self.nargs`, on the object that all threads share, and
sets that to None at its end.

Fix: pass the arguments along as a local variable. This one is for Triton's tracker.
"""

from concurrent.futures import ThreadPoolExecutor, wait

import torch

try:
    import triton
except ModuleNotFoundError:
    print("n/a: this needs triton")
    raise SystemExit from None

other_thread, other_launches, tuned = ThreadPoolExecutor(1), [], []


class CpuKernel:  # stands for a @triton.jit function
    arg_names = ("source", "result", "n", "BLOCK")

    @staticmethod
    def fn(source, result, n, BLOCK):
        result.copy_(source * 2)

    def run(self, source, result, n, BLOCK, **launch_options):
        self.fn(source, result, n, BLOCK)


def benchmark(call, quantiles):
    call()
    if tuned and not other_launches:  # stands for a long benchmark
        other_launches.append(other_thread.submit(launch, 16))
        wait(other_launches, 2)  # times out if launches take turns
    return [1.0, 1.0, 1.0]


def launch(n):
    result = torch.empty(n)
    double[(1,)](torch.ones(n), result, n)
    assert result.eq(2).all()
    tuned.append(n)


configs = [triton.Config({"BLOCK": size}) for size in (4, 8)]
double = triton.autotune(configs, key=["n"], do_bench=benchmark)(CpuKernel())
launch(16)
launch(32)
other_launches[0].result(60)
