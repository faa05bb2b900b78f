"""The kernel for the autotuner hazards. Triton picks its interpreter, or not, when this is imported."""

import triton
import triton.language as tl


@triton.jit
def add_one(values: tl.tensor, n: tl.int32, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(values + index, tl.load(values + index, mask=index < n) + 1, mask=index < n)
