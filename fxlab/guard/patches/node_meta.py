"""Each thread has its own FX node metadata, which create_block_mask also writes.

Torch: annotate() adds a key to a global dict and later removes it. A compile swaps that dict.
Fails: a thread adds its key, a compile swaps the dict, and removing the key raises KeyError.
Change: each thread has its own dict. Threads that take part in a trace share the tracer's.
Assumes: an annotation is meant for the traces that its own thread starts.
"""

from torch.fx import traceback

from ..editing.edits import Edits
from ..services.per_thread import Container, localise

IDLE = {"current_replay_node": None, "should_preserve_node_meta": False, "_should_preserve_node_meta": False}
WRITERS = (
    "torch._functorch._aot_autograd.graph_capture_wrappers",
    "torch.fx.experimental.proxy_tensor",
    "torch.utils.checkpoint",
)
# Finding the thread's dict is a call, so Ctrl-C can land before the key is added, or before it is removed.
REMOVING = """\
try: current_meta.pop('custom', None)
except KeyboardInterrupt:
    current_meta.pop('custom', None)
    raise"""


def apply(edits: Edits) -> None:
    edits.rewrite(traceback, "annotate", {"del current_meta['custom']": REMOVING})
    localise(edits, traceback, {name: idle for name, idle in IDLE.items() if hasattr(traceback, name)})
    localise(edits, traceback, {"current_meta": {}}, *WRITERS, own=Container)
