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

from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame
from torch.utils import checkpoint

from .edits import Edits
from .rewriting import BODY, rewrite

ENDING = "try: ...\nexcept BaseException:\n gen.close()\n raise"

# By thread, its checkpoints. Each is freed by its backward pass, or together with its output.
_awaiting: dict[int, weakref.WeakSet[Any]] = {}


def apply(edits: Edits) -> None:
    set_lru_cache = eval_frame._set_lru_cache  # type: ignore[attr-defined]
    is_fixed = False

    def fix_the_order(new_checkpoint: object = None) -> None:
        nonlocal is_fixed
        # Autograd's device thread, which Python did not start, recomputes for the others.
        if is_fixed or isinstance(threading.current_thread(), threading._DummyThread):
            return
        me = threading.get_ident()
        if new_checkpoint is not None:
            _awaiting.setdefault(me, weakref.WeakSet()).add(new_checkpoint)
        if any(theirs for thread, theirs in _awaiting.copy().items() if thread != me):
            is_fixed = True
            set_lru_cache(False)

    edits.on_undo(lambda: is_fixed and set_lru_cache(True))
    edits.described.append("turns off the reordering of dynamo's cache, once threads' checkpoints overlap")
    hook = {"_guard_fix_the_order": fix_the_order}
    rewrite(edits, checkpoint, "_CheckpointFrame.__init__", {BODY: "_guard_fix_the_order(self)\n..."}, **hook)
    # Afterwards, since a checkpoint may begin during the compile, and the graph enters the cache only then.
    after = {BODY: "try: ...\nfinally: _guard_fix_the_order()"}
    rewrite(edits, convert_frame, "CatchErrorsWrapper.__call__", after, **hook)
    if "gen" in checkpoint.checkpoint.__wrapped__.__code__.co_varnames:
        rewrite(edits, checkpoint, "checkpoint", {"ret = function(*args, **kwargs)": ENDING})
