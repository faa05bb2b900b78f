"""is_compiling() and is_exporting() are true only in the thread that compiles or exports.

Torch: both read globals, which a compile or an export sets.
Fails: code on another thread asks meanwhile, and takes the branch that was meant for tracing.
Change: each thread has its own value of those globals.
Assumes: a thread that works for an export got its job in one of the ways that hand_overs.py lists. It then
    sees the exporting thread's values, if export_isolation is applied.
"""

import torch.compiler

from ..editing.edits import Edits
from ..editing.errors import CannotApply, NotNeeded
from ..services import hand_overs
from ..services.per_thread import Variable, localise
from ..services.scopes import Scope

FLAGS = ("_is_compiling_flag", "_is_exporting_flag", "_is_non_strict_tracing_flag")


class _Flag(Variable):
    def _inherited(self) -> object:
        for export in hand_overs.mine.context:
            if isinstance(export, Scope) and export in export.under_way:
                return self.get(export.thread, self.idle)
        return super()._inherited()


def apply(edits: Edits) -> None:
    shared = [name for name in FLAGS if hasattr(torch.compiler, name)]
    if shared:
        writers = ("torch._export.utils", "torch._dynamo.convert_frame")
        localise(edits, torch.compiler, dict.fromkeys(shared, False), *writers, own=_Flag)
    elif hasattr(torch.compiler, "_session_flags"):
        raise NotNeeded("this torch already keeps these flags per thread")
    else:
        raise CannotApply("torch.compiler has no _is_compiling_flag")
