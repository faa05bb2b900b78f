"""Each thread has its own FX node metadata, which create_block_mask also writes."""

from torch.fx import traceback

from .edits import Edits
from .per_thread import Container, localise

IDLE = {"current_replay_node": None, "should_preserve_node_meta": False, "_should_preserve_node_meta": False}
WRITERS = (
    "torch._functorch._aot_autograd.graph_capture_wrappers",
    "torch.fx.experimental.proxy_tensor",
    "torch.utils.checkpoint",
)


def apply(edits: Edits) -> None:
    localise(edits, traceback, {name: idle for name, idle in IDLE.items() if hasattr(traceback, name)})
    localise(edits, traceback, {"current_meta": {}}, *WRITERS, own=Container)
