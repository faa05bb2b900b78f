"""Hear a checkpoint whose recompute differs from its forward, by comparing samples of the two."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from . import hooks, wording
from .draws import generators
from .holds import POLL_SECONDS, Holds
from .watcher import Watcher, other_threads, own_stack

ELEMENTS, TOLERANCE = 257, 0.02  # dropout moves values far more than a kernel's order of summing does
ALWAYS, THEN_EVERY = 50, 97  # when only watching, since a comparison waits for the device
HELD, HOLD_SECONDS = 4, 1.0
# A hold lets many draws through. After only one or two, other threads may draw just as much during the
# recompute, which then comes out right by chance and hides the race.
STATES_TO_SEE = 20


class _Sample(dict[str, Any]):
    """Stands for the description of a saved tensor, which torch compares with the recomputed one's."""

    def __init__(self, about: dict[str, Any] | None, x: Any, report: Callable[[], None]) -> None:
        super().__init__(about or {})
        self.report, self.values_seen = report, None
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
        # A weight or a running mean is the same storage both times, and may well have changed.
        if first is not None and second is not None and self.storage() is not again.storage():
            with _plainly():
                if first.shape == second.shape and (first - second).norm() > TOLERANCE * first.norm():
                    self.report()
        return super().__ne__(again)


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def listen(watcher: Watcher, holds: Holds | None) -> None:
    numbers, holding, held = itertools.count(), threading.Lock(), itertools.count()

    def begin() -> Callable[[], None] | None:
        """The checkpoint has just saved the generators. Returns how to report it, if it is to be compared."""
        if watcher.mine() or torch._C._are_functorch_transforms_active():
            return None
        if (number := next(numbers)) > ALWAYS and number % THEN_EVERY and not holds:
            return None
        # Noted before the hold, because a thread may draw during it and then end.
        trainer, was_alone = threading.current_thread(), not other_threads()
        company = [*map(watcher.about_other, other_threads(working=True)[:1])]
        if holds and not was_alone and holding.acquire(blocking=False):
            states, end = set[object](), time.monotonic() + HOLD_SECONDS * (next(held) < HELD)
            while time.monotonic() < end and len(states) < STATES_TO_SEE:
                states.add(hash(tuple(read() for name, read in generators().items() if name != "python")))
                time.sleep(POLL_SECONDS)
            holding.release()
        stack, what = own_stack()[::-1], "recomputed a checkpoint, and got other values than its forward did"

        def report() -> None:
            """On a GPU this runs on autograd's thread. A trainer alone in both passes met no race."""
            if not was_alone or set(other_threads()) - {trainer}:
                where: dict[str, Any] = {
                    "thread": watcher.name_of(trainer),
                    "line": wording.users_line(stack),
                }
                watcher.report("checkpoint-mismatch", what, **where, **(company[0] if company else {}))

        return report

    def describing(describe: Any) -> Any:
        if describe is None or not (report := begin()):
            return describe
        sample = lambda x: _Sample(describe(x), x, report)  # noqa: E731
        hooks.hidden(sample)
        return sample

    def outputs_of(context: Any, report: Any, outputs: Any) -> Any:
        if report := report or getattr(context, "watch_report", None):
            samples = [_Sample(None, output, report) for output in tree_leaves(outputs)]
            any(first != again for first, again in zip(getattr(context, "watch", []), samples, strict=False))
            context.watch_report, context.watch = report, samples
        return outputs

    module = "torch.utils.checkpoint"
    sampling = {"self.metadata_fn = metadata_fn": "self.metadata_fn = _watch_describing(metadata_fn)"}
    hooks.insert(module, "_CheckpointFrame.__init__", sampling, _watch_describing=describing)
    first = {"run_function(": "_watch_outputs(ctx, _watch_begin(), ...)"}
    hooks.insert(module, "CheckpointFunction.forward", first, _watch_outputs=outputs_of, _watch_begin=begin)
    hooks.insert(
        module, "CheckpointFunction.backward", {"ctx.run_function(": "_watch_outputs(ctx, None, ...)"}
    )
