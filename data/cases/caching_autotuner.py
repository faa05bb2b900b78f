"""Launching an Inductor kernel raises while another thread's compile stores that kernel in the cache.

Expected: the launch runs. The launcher here is a stand-in, so no GPU is needed; we have not seen this on one.

Got: `ValueError: not enough values to unpack (expected 1, got 0)`.

Cause: graphs that contain the same Triton kernel share its `CachingAutotuner`. To cache it, a compile takes
away its launchers, copies it, and puts them back.

Fix: make a shallow copy first, and strip that, so that the live kernel is never changed.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from torch._inductor.runtime import hints, triton_heuristics
from torch._inductor.triton_bundler import TritonBundler

try:
    import triton
    import triton.language as tl
except ModuleNotFoundError:
    print("n/a: this needs triton")
    raise SystemExit from None

copying, launched = threading.Event(), threading.Event()
config, compiler_thread, caching, launches = triton.Config({"BLOCK": 16}), ThreadPoolExecutor(1), [], []


@triton.jit
def do_nothing(BLOCK: tl.constexpr):
    pass


def cache_the_kernel():  # as every Inductor compile does
    def pause_in_the_copy(frame, event, arg):
        if event == "call" and frame.f_code.co_name == "__getstate__":
            copying.set()
            assert launched.wait(60)

    TritonBundler._static_autotuners = []
    sys.setprofile(pause_in_the_copy)
    TritonBundler.put_static_autotuner("do_nothing", kernel)


class Launcher:  # stands for a compiled kernel
    store_cubin, cache_hash, n_regs, n_spills, shared = False, "", 0, 0, 0

    @property
    def config(self):  # run() reads this after it has seen a launcher, and before it takes it
        if not caching:
            caching.append(compiler_thread.submit(cache_the_kernel))
            assert copying.wait(60)
        return config

    def __call__(self, stream):
        launches.append(stream)


meta = {"device": hints.DeviceProperties("cuda", 0, 132, 90), "signature": {}, "constants": {}}
kernel = triton_heuristics.CachingAutotuner(
    do_nothing, meta, [config], None, [], False, hints.HeuristicType.POINTWISE, inductor_meta={}
)
kernel.launchers = [Launcher()]
try:
    kernel.run(stream=0)
finally:
    launched.set()
caching[0].result(60)
assert launches == [0]
