"""With cpp_wrapper, one thread's integer division by zero is raised in another thread, or in none.

Expected: every division by zero raises, and no other call does.

Got: some divisions by zero return a number, and some correct calls raise. Nothing can pause a kernel from
Python, so the script makes many calls.

Cause: from torch 2.13, each of Inductor's CPU kernels points one global,
`inductor_cpu_integer_div_error_flag`, at a local of its own. The C++ wrapper releases the GIL, so kernels
overwrite each other's pointer.

Fix: pass the kernel's own flag to the functions that divide.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

if torch.__version__ < "2.13":
    print("n/a: on this torch, any compiled division by zero kills the process")
    raise SystemExit

CALLS = 2000
torch.set_num_threads(1)  # with OpenMP, the same race can abort the process
divide = torch.compile(lambda a, b: a // b, dynamic=False, options={"cpp_wrapper": True})
ones, start = torch.ones(200_000, dtype=torch.long), threading.Barrier(2)
with_a_zero = ones.clone()
with_a_zero[100_000] = 0
divide(ones, ones)


def count_errors(divisor):
    errors = 0
    start.wait(60)
    for _ in range(CALLS):
        try:
            divide(ones, divisor)
        except RuntimeError:
            errors += 1
    return errors


for _ in range(10):  # on a busy machine, a whole round can pass with no two kernels overlapping
    with ThreadPoolExecutor(2) as pool:
        innocent, guilty = pool.map(count_errors, [ones, with_a_zero], timeout=120)
    assert (innocent, guilty) == (0, CALLS), (
        f"{innocent} right calls raised, and {CALLS - guilty} divisions by zero returned"
    )
