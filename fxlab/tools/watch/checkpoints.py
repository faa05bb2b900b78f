"""Hear an eager checkpoint whose recompute went wrong because another thread used the random generator.

Samples of the two passes are compared. A block that draws nothing is unharmed by another thread's draws, and
one with state of its own differs with no thread's help. So both the values and the generator must differ.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from . import patching
from .call_sites import own_stack, users_line
from .generators import in_use, state_of
from .threads import name_of, other_threads
from .watcher import Watcher

ELEMENTS, TOLERANCE = 257, 0.02  # dropout moves values far more than a kernel's order of summing does
ALWAYS, THEN_EVERY = 50, 97  # when only watching, since a comparison waits for the device


class _Sample(dict[str, Any]):
    """Stands for the description of a saved tensor, which torch compares with the recomputed one's."""

    def __init__(self, about: dict[str, Any] | None, x: Any, report: Callable[[str], None]) -> None:
        super().__init__(about or {})
        self.report, self.values_seen = report, None
        self.generators, self.generators_again = _generators(), dict[str, int]()
        with _plainly():
            is_plain = (
                type(x) is torch.Tensor and x.layout is torch.strided and not (x.is_nested or x.is_meta)
            )
            if is_plain and torch._C._has_storage(x) and (x.is_floating_point() or x.dtype is torch.bool):
                self.values_seen = (
                    x.detach().flatten()[:: x.numel() // ELEMENTS | 1].to(torch.float, copy=True)
                )
                self.storage = weakref.ref(x.untyped_storage())

    def __ne__(self, again: Any) -> bool:
        first, second = self.values_seen, again.values_seen
        now = self.generators_again or again.generators
        moved = [name for name, state in self.generators.items() if state != now[name]]
        # A weight or a running mean is the same storage both times, and may well have changed.
        if moved and first is not None and second is not None and self.storage() is not again.storage():
            with _plainly():
                if first.shape == second.shape and (first - second).norm() > TOLERANCE * first.norm():
                    self.report(moved[-1])
        return super().__ne__(again)


def _generators() -> dict[str, int]:
    return {name: hash(state_of(in_use(name))) for name in ("cpu", "cuda")}


def _saved_again(frame: Any, number: int) -> None:
    """Torch describes a recomputed tensor only later, when the generators have been put back."""
    for sample in frame.x_metadatas[number : number + 1]:
        if isinstance(sample, _Sample):
            sample.generators_again = _generators()


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def listen(watcher: Watcher, compares_all: bool) -> None:
    numbers = itertools.count()

    def begin() -> Callable[[str], None] | None:
        """A checkpoint begins. Returns how to report it, if it is to be compared."""
        if watcher.spans.mine() or torch._C._are_functorch_transforms_active():
            return None
        if (number := next(numbers)) > ALWAYS and number % THEN_EVERY and not compares_all:
            return None
        watcher.counts.update(checkpoints=bool(other_threads()))
        # On a GPU the report comes from autograd's thread, so the trainer is noted now.
        trainer, stack = name_of(threading.current_thread()), own_stack()

        def report(generator: str) -> None:
            what = "recomputed a checkpoint while another thread used the generator, and got other values"
            where = {"thread": trainer, "line": users_line(stack), "line_is": "made the checkpoint"}
            watcher.report("checkpoint-mismatch", what, generator=generator, **where)  # type: ignore[arg-type]

        return report

    def describing(describe: Any) -> Any:
        if describe is None or not (report := begin()):
            return describe
        sample = lambda x: _Sample(describe(x), x, report)  # noqa: E731
        patching.hidden(sample)
        return sample

    def outputs_of(context: Any, report: Any, outputs: Any) -> Any:
        if report := report or getattr(context, "watch_report", None):
            samples = [_Sample(None, output, report) for output in tree_leaves(outputs)]
            any(first != again for first, again in zip(getattr(context, "watch", []), samples, strict=False))
            context.watch_report, context.watch = report, samples
        return outputs

    module = "torch.utils.checkpoint"
    sampling = {"self.metadata_fn = metadata_fn": "self.metadata_fn = _watch_describing(metadata_fn)"}
    patching.insert(module, "_CheckpointFrame.__init__", sampling, _watch_describing=describing)
    counting = "recomp_idx = target_frame.recomp_counter[gid]"
    again = {counting: "...\n_watch_saved_again(target_frame, recomp_idx)"}
    patching.insert(module, "_recomputation_hook.__init__", again, _watch_saved_again=_saved_again)
    first = {"run_function(": "_watch_outputs(ctx, _watch_begin(), ...)"}
    patching.insert(
        module, "CheckpointFunction.forward", first, _watch_outputs=outputs_of, _watch_begin=begin
    )
    patching.insert(
        module, "CheckpointFunction.backward", {"ctx.run_function(": "_watch_outputs(ctx, None, ...)"}
    )
