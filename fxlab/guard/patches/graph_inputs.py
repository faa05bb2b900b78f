"""Each thread has its own table of the streams, events and modules that its running graph uses.

Torch: a compiled call puts such objects in a global table, and its graph looks them up by index.
Fails: before the lookup, a compile empties the table, or another call fills it with its own objects.
Change: a call or a compile starts a new table for its thread, where torch would empty the shared one.
Assumes: a thread that has started none, such as autograd's, wants the latest, as it gets in torch.
"""

from threading import get_ident

from torch._dynamo import graph_bytecode_inputs

from ..editing.edits import Edits
from ..services.per_thread import Container, localise

TABLE = "index_to_external_object_weakref"


class _Table(Container):
    def _own(self) -> object:
        return self.get(get_ident(), self.shown)


def apply(edits: Edits) -> None:
    module, reader = graph_bytecode_inputs, "torch._functorch._aot_autograd.runtime_wrappers"
    localise(edits, module, {"keep_alive": []}, own=Container)
    localise(edits, module, {TABLE: None}, reader, own=_Table)
    for function in ("store_user_object_weakrefs", "reset_user_object_tracking"):
        edits.rewrite(module, function, f"_guard.{TABLE}.value = {type(vars(module)[TABLE])()}\n...")
