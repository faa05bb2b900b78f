"""How a benchmark process is set up, in the same way for every remedy."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
from typing import Any

import torch
from torch._inductor import cpp_builder, cpu_vec_isa

from ...files import write_atomically
from ...paths import cache, kernel_cache


def configure_process(intra_op_threads: int = 1, cache_folder: str | None = None) -> None:
    """With no `cache_folder`, kernels go in the one that every run on this torch shares."""
    torch.set_num_threads(intra_op_threads)
    cache_folder = cache_folder or kernel_cache(torch.__version__, intra_op_threads)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_folder
    os.environ["TRITON_CACHE_DIR"] = os.path.join(cache_folder, "triton")
    _remember_cpu_probes()
    _keep_freed_memory()


def _keep_freed_memory() -> None:
    """By default glibc unmaps each large tensor, and threads then queue in the kernel to fault it back in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for setting, size in ((trim_threshold, 2**30), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(setting, size)


def _remember_cpu_probes() -> None:
    """Each probe of the compiler's vector support starts a Python that imports torch: seconds, every run."""
    probe = cpu_vec_isa.VecISA.check_build

    def remembered(isa: Any, *args: Any, **kwargs: Any) -> bool:
        compiler = cpp_builder.get_compiler_version_info(cpp_builder.get_cpp_compiler())
        question = repr((torch.__version__, compiler, isa.build_arch_flags(), args, kwargs))
        answer = cache() / "cpu-probes" / hashlib.sha256(question.encode()).hexdigest()
        if not answer.exists():
            answer.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(answer, str(probe(isa, *args, **kwargs)))
        return answer.read_text() == "True"

    cpu_vec_isa.VecISA.check_build = remembered
