"""Each thread has its own CUDA graph trees and recordings, as it does from torch 2.13.

Torch: before 2.13, the trees exist only on the thread that imported them, and a graph has one recording.
Fails: a second thread's call ends in an assertion. Past it, two threads would share output buffers.
Change: a thread gets its own trees and recordings at first use. Warming up and recording take a lock,
    because they change the allocator for the whole process. Replays take none.
Assumes: that is all the state there is. Only one forced race has tested it on a GPU, so a second thread
    gets a warning.
"""

import ctypes
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import utils

from ..editing.edits import Edits
from ..editing.errors import NotNeeded
from ..editing.templates import inside
from ..services.waits import TimedLock
from ..services.warning import warn_once

TREES = "torch._inductor.cudagraph_trees"
CONTAINERS, LOCKS = "tree_manager_containers", "tree_manager_locks"

recording = TimedLock("another thread's CUDA graph recording", seconds=600)


def apply(edits: Edits) -> None:
    source = Path(torch.__file__).parent / "_inductor" / "cudagraph_trees.py"
    if "def _initialize_tls" in source.read_text("utf-8"):
        raise NotNeeded("this torch already keeps CUDA graphs per thread")
    edits.once_imported(TREES, lambda trees: _patch_trees(edits, trees))
    own = "return _guard.cuda_graphs.for_each_thread(cudagraphify_fn, model, static_input_idxs)"
    edits.rewrite("torch._inductor.compile_fx", "cudagraphify", {"return run": own})


def _patch_trees(edits: Edits, trees: Any) -> None:
    edits.described.append(
        "calls Py_IncRef on each thread's table of trees, which torch would free too early"
    )
    for imported_here in vars(trees.local).values():  # see _stash
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(imported_here))
    alone = inside("waits.Holding(_guard.cuda_graphs.recording)", "_holding")
    for method in ("__init__", "run_eager", "record_function"):
        edits.rewrite(trees, f"CUDAGraphTreeManager.{method}", alone)
    edits.rewrite(trees, "get_obj", "_guard.cuda_graphs.set_up(local)\n...")


def set_up(local: threading.local) -> None:
    """In torch's thread state, which autograd's device thread takes over for each backward."""
    if not hasattr(local, CONTAINERS) and not torch._C._is_key_in_tls(CONTAINERS):
        warn_once("CUDA graphs on this thread rely on the cuda_graphs patch, tested only briefly on a GPU")
        _stash(CONTAINERS, {})
        _stash(LOCKS, defaultdict(threading.Lock))


def _stash(key: str, value: object) -> None:
    """Torch drops a reference when the thread exits, though it may never have taken one."""
    references = sys.getrefcount(value)
    torch._C._stash_obj_in_tls(key, value)
    if sys.getrefcount(value) == references:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def for_each_thread(record: Callable[..., Any], model: Any, static_inputs: Any) -> Callable[[Any], Any]:
    """A recording owns its buffers. It goes with the trees, since one device thread serves many threads."""
    module = sys.modules[TREES]

    def run(inputs: Any) -> Any:
        trees = module.get_obj(module.local, CONTAINERS)
        if (recordings := trees.get(__name__)) is None:
            recordings = trees[__name__] = weakref.WeakKeyDictionary()
        if (replay := recordings.get(itself())) is None:
            with utils.preserve_rng_state():
                replay = recordings[itself()] = record(model, inputs, static_inputs)
        return replay(inputs)

    itself = weakref.ref(run)  # a cycle would hold GPU memory until the next collection
    return run
