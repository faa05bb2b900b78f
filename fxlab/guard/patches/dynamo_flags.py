"""Three switches that a compile sets for itself no longer reach other threads.

Torch: globals say whether new GraphModules are built lazily, whether dynamo is to skip their code, and
    whether a graph break is an error.
Fails: a GraphModule that is copied beside a compile can never be compiled. A graph break raises in one
    thread because another is in an error_on_graph_break block.
Change: each thread has its own value of those globals.
Assumes: error_on_graph_break is meant for the thread that enters it.
"""

from torch._dynamo import convert_frame, utils
from torch.fx import _lazy_graph_module, graph_module

from ..editing.edits import Edits
from ..services.per_thread import localise


def apply(edits: Edits) -> None:
    lazy = ("_use_lazy_graph_module_flag", "_force_skip_lazy_graph_module_flag")
    localise(edits, _lazy_graph_module, dict.fromkeys(lazy, False))
    builder = {"_forward_from_src": convert_frame.original_forward_from_src}
    localise(edits, graph_module, builder, convert_frame.__name__)
    localise(edits, utils, {"_error_on_graph_break": False})
