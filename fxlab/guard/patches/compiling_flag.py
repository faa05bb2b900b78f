"""is_compiling() and is_exporting() are true only in the thread that compiles or exports.

Torch: both read globals, which a compile or an export sets.
Fails: code on another thread asks meanwhile, and takes the branch that was meant for tracing.
Change: each thread has its own value of those globals.
Assumes: a thread that works for another thread's export does not need to know of it.
"""

import torch.compiler

from ..editing.edits import Edits
from ..editing.errors import CannotApply, NotNeeded
from ..services.per_thread import localise

FLAGS = ("_is_compiling_flag", "_is_exporting_flag", "_is_non_strict_tracing_flag")


def apply(edits: Edits) -> None:
    shared = [name for name in FLAGS if hasattr(torch.compiler, name)]
    if shared:
        writers = ("torch._export.utils", "torch._dynamo.convert_frame")
        localise(edits, torch.compiler, dict.fromkeys(shared, False), *writers)
    elif hasattr(torch.compiler, "_session_flags"):
        raise NotNeeded("this torch already keeps these flags per thread")
    else:
        raise CannotApply("torch.compiler has no _is_compiling_flag")
