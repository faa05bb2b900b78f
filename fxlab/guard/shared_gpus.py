"""The GPU side of shared_generator. No GPU has run this; it is tested with stand-ins.

Draws on a GPU cannot be sent to another generator. So a worker's seed leaves other workers' GPUs alone, and
checkpoints of two threads that overlap on one GPU raise, where they would give wrong gradients.
"""

import _thread
import dataclasses
import threading
import traceback
import weakref
from typing import Any

import torch

from . import generators
from .edits import Edits
from .hand_overs import Job, is_main, mine
from .rewriting import BODY, rewrite
from .streams import Claim, fingerprint, in_backward

CHECKPOINTERS = {"torch.utils.checkpoint", "torch._prims.rng_prims"}


@dataclasses.dataclass
class _Save:
    """A GPU's state that a checkpoint has saved, and not yet restored."""

    gpu: int
    thread: int
    overlaps: bool = False


only_its_own = False  # with own_rng, a worker seeds no GPU but its current one
_seeded_by: dict[int, tuple[Job, int]] = {}  # by GPU: the worker, and how often the main thread had seeded
_open: weakref.WeakKeyDictionary[Any, _Save] = weakref.WeakKeyDictionary()  # by the saved tensor's storage


def apply(edits: Edits) -> None:
    route_seeds(edits)
    module, hooks = torch.cuda.random, {"_guard_saved": _saved, "_guard_restoring": _restoring}
    saving = {"default_generator.get_state(": "_guard_saved(..., idx)"}
    rewrite(edits, module, "get_rng_state", saving, **hooks)
    rewrite(edits, module, "set_rng_state", {BODY: "_guard_restoring(new_state)\n..."})


def route_seeds(edits: Edits) -> None:
    if "_guard_seed_gpus" not in vars(torch.random):  # two patches need this
        for function in ("_manual_seed_impl", "seed"):
            seeding = {"torch.cuda.manual_seed_all": "... if _guard_is_main() else _guard_seed_gpus"}
            rewrite(
                edits,
                torch.random,
                function,
                seeding,
                _guard_seed_gpus=seed_as_a_worker,
                _guard_is_main=is_main,
            )


def seed_as_a_worker(seed: int) -> None:
    """Seed this thread's GPU, and each that no other running worker has seeded."""
    if only_its_own:
        return torch.cuda.manual_seed(seed)
    if not torch.cuda.is_initialized():  # then no thread has chosen a GPU
        return torch.cuda.manual_seed_all(seed)
    _seeded_by[torch.cuda.current_device()] = mine.job, Claim.main_seeds
    for gpu, generator in enumerate(torch.cuda.default_generators):
        job, main_seeds = _seeded_by.get(gpu, (mine.job, 0))
        if job is mine.job or not job.is_running or main_seeds < Claim.main_seeds:
            generator.manual_seed(seed)


def _saved(state: Any, gpu: int) -> Any:
    if not _thread._count() or generators.is_compiling():
        return state
    # A hand-written checkpoint saves in an autograd.Function's forward, where this mode is off.
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if in_function or in_backward() or not CHECKPOINTERS.isdisjoint(callers):
        save = _Save(gpu, threading.get_ident())
        # A backward pass may run on any thread, so only a forward pass shows that a second thread is at work.
        for storage in () if in_backward() else _open.keyrefs():
            other = _open.get(storage() or state.untyped_storage())
            if other and other.gpu == gpu and other.thread != save.thread:
                other.overlaps = save.overlaps = True
        _open[state.untyped_storage()] = save
    return state


def _restoring(state: Any) -> None:
    save = _open.pop(state.untyped_storage(), None) if _open and not generators.is_compiling() else None
    if not (save and save.overlaps and in_backward()):
        return
    if fingerprint(torch.cuda.default_generators[save.gpu].get_state()) != fingerprint(state):
        raise RuntimeError(
            f"fxlab.guard: two threads' checkpoints overlapped on cuda:{save.gpu} while its random generator "
            "moved, so a recompute could replay the wrong dropout mask. Give each thread a GPU of its own, "
            "hold one lock from each forward pass to the end of its backward pass, or use processes. If the "
            "checkpointed block draws nothing, pass preserve_rng_state=False."
        )
