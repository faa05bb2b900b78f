"""A checkpoint's recompute runs the graph that its forward pass ran, and its hooks stay on its thread.

Torch: dynamo tries first the graph that any thread compiled or used last. A non-reentrant checkpoint pairs
    the tensors that its two passes save by their position alone.
Fails: another thread's new shape brings a more general graph, which then serves this thread's recompute.
    That raises CheckpointError, or gives a wrong gradient if the shapes agree. On 2.11, a checkpoint that
    has failed also leaves its hooks to the garbage collector, which takes them off some other thread.
Change: once a thread compiles or checkpoints while another's checkpoint awaits its backward pass, dynamo
    keeps its graphs in a fixed order, with new ones last. A checkpoint that fails ends at once.
Assumes: until then, another thread's call outside a checkpoint does not reorder two graphs that both fit.
"""

import threading
import weakref
from typing import Any

from torch.utils import checkpoint

from ..editing.edits import Edits
from ..services import compiles, threads

ENDING = "try: ...\nexcept BaseException:\n gen.close()\n raise"

# By thread, its checkpoints. Each is freed by its backward pass, or together with its output.
_awaiting: dict[int, set[weakref.ref[Any]]] = {}


def apply(edits: Edits) -> None:
    edits.needs(compiles.apply)
    # Afterwards, since a checkpoint may begin during the compile, and the graph enters the cache only then.
    edits.listen(compiles.on_result, lambda result, frame: look_for_overlap())
    edits.rewrite(checkpoint, "_CheckpointFrame.__init__", "_guard.checkpoints.look_for_overlap(self)\n...")
    if "gen" in checkpoint.checkpoint.__wrapped__.__code__.co_varnames:
        edits.rewrite(checkpoint, "checkpoint", {"ret = function(*args, **kwargs)": ENDING})
    edits.described.append("turns off the reordering of dynamo's cache, once threads' checkpoints overlap")


def look_for_overlap(new_checkpoint: object = None) -> None:
    # Autograd's device thread recomputes for the others.
    if compiles.order_is_fixed.is_set() or threads.is_torchs(threading.current_thread()):
        return
    me = threading.get_ident()
    if new_checkpoint is not None:
        mine = _awaiting.setdefault(me, set())
        mine.add(weakref.ref(new_checkpoint, mine.discard))  # a WeakSet's own callback would swallow Ctrl-C
    if any(theirs for thread, theirs in _awaiting.copy().items() if thread != me):
        compiles.fix_the_order()
