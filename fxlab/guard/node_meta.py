"""Each thread has its own FX node metadata, which create_block_mask also writes."""

from collections.abc import Callable

from torch.fx import traceback

from .edits import Edits
from .per_thread import localise

INITIAL: dict[str, Callable[[], object]] = {
    "current_meta": dict,
    "current_replay_node": lambda: None,
    "should_preserve_node_meta": bool,
    "_should_preserve_node_meta": bool,
}


def apply(edits: Edits) -> None:
    # Other torch modules import this very dict by name, so the installing thread keeps it.
    shared_meta = traceback.current_meta
    localise(edits, traceback, {name: make for name, make in INITIAL.items() if hasattr(traceback, name)})
    traceback.current_meta = shared_meta
