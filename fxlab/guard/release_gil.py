"""Other threads can run while one of Inductor's CPU kernels does.

Torch: Inductor's default wrapper calls each C++ kernel with the GIL held. Eager operators release it.
Fails: nothing, but threads that spend their time in compiled kernels run one at a time.
Change: the binding reads its arguments, releases the GIL, calls the kernel, and takes the GIL back.
Assumes: a kernel touches no Python object. The binding's text is part of a kernel's cache key, so a kernel
    that was built the other way is built again.
"""

from typing import Any

from .edits import CannotApply, Edits
from .import_hook import once_imported

HOLDING = "kernel({}); Py_RETURN_NONE;"
# A template for str.format. The destructor takes the GIL back even if the kernel throws.
RELEASING = """[](auto... parsed) {{
    struct Released {{
        PyThreadState* thread = PyEval_SaveThread();
        ~Released() {{ PyEval_RestoreThread(thread); }}
    }} released;
    kernel(parsed...);
}}({}); Py_RETURN_NONE;"""


def apply(edits: Edits) -> None:
    def patch(codecache: Any) -> None:
        if codecache.CppPythonBindingsCodeCache.call_entry_function != HOLDING:
            raise CannotApply("Inductor calls its kernels in another way")
        edits.set(codecache.CppPythonBindingsCodeCache, "call_entry_function", RELEASING)

    once_imported(edits, "torch._inductor.codecache", patch)
