"""Other threads can run while one of Inductor's CPU kernels does.

Torch: Inductor's default wrapper calls each C++ kernel with the GIL held. Eager operators release it.
Fails: nothing, but threads that spend their time in compiled kernels run one at a time.
Change: the binding reads its arguments, releases the GIL, calls the kernel, and takes the GIL back.
    From torch 2.13, kernels report a division by zero through one global, which only the GIL protects. So a
    kernel that divides integers keeps the GIL, and the others no longer write that global.
Assumes: a kernel touches no Python object, and no other thread changes its tensors. The binding's text is
    part of a kernel's cache key, so a kernel that was built the other way is built again.
"""

import re
from pathlib import Path
from typing import Any

import torch

from ..editing.edits import Edits
from ..editing.errors import CannotApply

HOLDING = "kernel({}); Py_RETURN_NONE;"
# A template for str.format. The destructor takes the GIL back even if the kernel throws. At exit, Python
# ends a daemon thread by unwinding it from that call, which in a destructor would abort the process.
RELEASING = """[](auto... parsed) {{
    struct Released {{
        PyThreadState* thread = PyEval_SaveThread();
        ~Released() {{
            try {{
                PyEval_RestoreThread(thread);
            }} catch (...) {{
                while (true) std::this_thread::sleep_for(std::chrono::hours(1));
            }}
        }}
    }} released;
    kernel(parsed...);
}}({}); Py_RETURN_NONE;"""
SETS_THE_GLOBAL = r"inductor_cpu_integer_div_error_flag = [^;]*;"
# In the header that all kernels share: the name of a function whose body reports a division by zero.
DIVIDER = r"(?ms)^inline [^\n(]* (\w+)\((?:(?!^}).)*note_integer_div_by_zero\(\);"
dividers: list[str] = []


def apply(edits: Edits) -> None:
    header = Path(torch.__file__).parent / "include/torch/csrc/inductor/cpp_prefix.h"
    dividers[:] = re.findall(DIVIDER, header.read_text("utf-8"))

    def patch(codecache: Any) -> None:
        if codecache.CppPythonBindingsCodeCache.call_entry_function != HOLDING:
            raise CannotApply("Inductor calls its kernels in another way")
        edits.rewrite(
            codecache,
            "CppPythonBindingsCodeCache.load_pybinding_async",
            {"cls.call_entry_function": "_call"},
            "main_code, _call = _guard.release_gil.release(main_code, cls.call_entry_function)\n...",
        )

    edits.once_imported("torch._inductor.codecache", patch)


def release(kernel: str, call: str) -> tuple[str, str]:
    """The source of a `kernel`, and the binding's `call` of it. The C++ wrapper has a call of its own."""
    if call != HOLDING or any(re.search(rf"\b{name}\s*[(<]", kernel) for name in dividers):
        return kernel, call
    return re.sub(SETS_THE_GLOBAL, "", kernel) + "\n#include <thread>\n", RELEASING
