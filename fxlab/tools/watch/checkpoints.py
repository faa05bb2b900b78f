"""Hear an eager checkpoint whose recompute went wrong because another thread used the random generator.

Samples of the two passes are compared. A block that draws nothing is unharmed by another thread's draws, and
one with state of its own differs with no thread's help. So both the values and the generator must differ.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

from ...guard.services.draws import NON_REENTRANT, state_of
from . import patching, spans, watcher
from .call_sites import own_stack, users_line
from .installed_guard import is_patched
from .record import counts
from .shared_generators import of_torch, torchs_in_use
from .threads import name_of, other_threads

SUMS = 257  # a sample is this many sums, and every element is in one of them
TOLERANCE = 0.02  # dropout moves values far more than a kernel's order of summing does
TOLERANCE_IF_FORCED = 1e-5  # no harm that our own pause did may go unnoticed
ALWAYS, THEN_EVERY = 50, 97  # when only watching, since a comparison waits for the device

_numbers = itertools.count()


class _Checkpoint:
    """One that has saved the generators, and is about to run its block on the `inputs`."""

    def __init__(self, inputs: Any) -> None:
        # On a GPU the report comes from autograd's thread, so the trainer is noted now.
        self.trainer, self.stack = name_of(), own_stack()
        self.tolerance = TOLERANCE
        counts.update(checkpoints=bool(other_threads()))
        # Pause only where the block's tensors can be compared.
        if watcher.IS_CHECK and all(map(_can_sample, filter(torch.is_tensor, tree_leaves(inputs)))):
            others = [of_torch(generator).pause("saved") for generator in torchs_in_use()]
            if any(others) and not is_patched("shared_generator"):
                self.tolerance = TOLERANCE_IF_FORCED

    def report(self, generator: Any) -> None:
        watcher.stop_at(
            "checkpoint-mismatch",
            "recomputed a checkpoint while another thread used the generator, and got other values",
            generator=of_torch(generator).name,
            thread=self.trainer,
            line=users_line(self.stack),
            line_is="made the checkpoint",
        )


class _Sample(dict[str, Any]):
    """Stands for the description of a saved tensor, which torch compares with the recomputed one's."""

    def __init__(self, about: Any, x: Any, owner: _Checkpoint) -> None:
        super().__init__(about or {})
        self.owner, self.sums = owner, None
        self.states, self.states_again = _states(), dict[Any, int]()
        with _plainly():
            if _can_sample(x):
                flat = x.detach().flatten().float().nan_to_num(0, 0, 0)
                self.sums = torch.nn.functional.pad(flat, (0, -len(flat) % SUMS)).view(-1, SUMS).sum(0)
                self.size, self.storage = flat.norm(), weakref.ref(x.untyped_storage())

    def __ne__(self, again: Any) -> bool:
        now = self.states_again or again.states
        moved = [generator for generator, state in self.states.items() if state != now.get(generator)]
        # A weight or a running mean is the same storage both times, and may well have changed.
        if (
            moved
            and self.sums is not None
            and again.sums is not None
            and self.storage() is not again.storage()
        ):
            with _plainly():
                if (self.sums - again.sums).norm() > self.owner.tolerance * self.size:
                    self.owner.report(moved[-1])
        return super().__ne__(again)


def _can_sample(x: Any) -> bool:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided
    return (
        is_plain
        and torch._C._has_storage(x)
        and not (x.is_nested or x.is_meta or x.is_complex() or x.is_quantized)
    )


def _states() -> dict[Any, int]:
    return {generator: hash(state_of(generator)) for generator in torchs_in_use()}


def _saved_again(frame: Any, number: int) -> None:
    """Torch describes a recomputed tensor only later, when the generators have been put back."""
    for sample in frame.x_metadatas[number : number + 1]:
        if isinstance(sample, _Sample):
            sample.states_again = _states()


def _compare_outputs(context: Any, owner: _Checkpoint | None, outputs: Any) -> Any:
    """A reentrant checkpoint saves no tensors, so its `outputs` stand in. This follows each of its passes."""
    context.watched = owner
    if owner:
        samples = [_Sample(None, output, owner) for output in tree_leaves(outputs)]
        any(map(operator.ne, vars(context).setdefault("watched_outputs", samples), samples))
    return outputs


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def _begin(restores: bool, inputs: Any) -> _Checkpoint | None:
    """Return the checkpoint, if it is to be compared. One that `restores` no state differs by design."""
    if not restores or spans.mine() or torch._C._are_functorch_transforms_active():
        return None
    if (number := next(_numbers)) > ALWAYS and number % THEN_EVERY and not watcher.IS_CHECK:
        return None
    return _Checkpoint(inputs)


def _describing(frame: Any, restores: bool, inputs: Any) -> Any:
    if (describe := frame.metadata_fn) and (owner := _begin(restores and torch.is_grad_enabled(), inputs)):
        frame.metadata_fn = lambda x: _Sample(describe(x), x, owner)
        patching.hidden(frame.metadata_fn)
    return frame


def listen() -> None:
    insert = functools.partial(patching.insert, checkpoint.__name__)
    insert(
        NON_REENTRANT,
        "_watch_describing(..., preserve_rng_state, args)",
        at="_CheckpointFrame(",
        _watch_describing=_describing,
    )
    insert(
        "_recomputation_hook.__init__",
        "...\n_watch_saved_again(target_frame, recomp_idx)",
        at="recomp_idx = target_frame.recomp_counter[gid]",
        _watch_saved_again=_saved_again,
    )
    insert(
        "CheckpointFunction.forward",
        "_watch_outputs(ctx, _watch_begin(preserve_rng_state, args), ...)",
        at="run_function(",
        _watch_begin=_begin,
        _watch_outputs=_compare_outputs,
    )
    insert(
        "CheckpointFunction.backward",
        "_watch_outputs(ctx, ctx.watched, ...)",
        at="ctx.run_function(",
        _watch_outputs=_compare_outputs,
    )
