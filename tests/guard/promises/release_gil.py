import re

import torch
import torch._dynamo
import torch._inductor.compile_fx

from fxlab import guard

from .helpers import raises

KERNEL = """
#include <stdexcept>
extern "C" int PyGILState_Check();
extern "C" void kernel(float* out, int64_t fail) {
    // Flex attention has "score mod function" in a comment, which is no call of mod.
    if (fail) throw std::runtime_error("planted");
    *out = PyGILState_Check();
}
"""


def case_a_kernel_runs_without_the_gil_and_no_cache_serves_the_other_kind():
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    def holds_gil():
        kernel, out = CppPythonBindingsCodeCache.load_pybinding(["float*", "int64_t"], KERNEL), torch.zeros(1)
        with raises(RuntimeError, "planted"):
            kernel(out, 1)
        kernel(out, 0)
        return bool(out)

    torch._inductor.config.cpp_cache_precompile_headers = False
    assert holds_gil()
    guard.install(release_gil=True)
    assert not holds_gil()
    guard.uninstall()
    assert holds_gil()


def case_only_a_kernel_that_can_report_a_division_by_zero_keeps_the_gil():
    from fxlab.guard.patches import release_gil

    def generated(function):
        torch._dynamo.reset()
        kernels.clear()
        assert torch.compile(function)(x, x).tolist() == function(x, x).tolist()
        (kernel,) = kernels
        return "PyEval_SaveThread" in kernel, bool(re.search(release_gil.SETS_THE_GLOBAL, kernel))

    def remember(code, *args, **kwargs):
        kernels.append(code)
        return load(code, *args, **kwargs)

    cache, kernels, x = torch._inductor.codecache.CppPythonBindingsCodeCache, [], torch.arange(1, 40)
    load, cache.load_async = cache.load_async, remember
    guard.install(release_gil=True)
    has_the_global = torch.__version__ >= "2.13"
    assert generated(lambda a, b: a + b) == (True, False)
    assert generated(lambda a, b: a % b) == (not has_the_global, has_the_global)
