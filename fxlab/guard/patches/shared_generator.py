"""A checkpoint's recompute gets the random numbers that its forward pass drew.

Torch: all threads draw from one generator. A checkpoint saves its state, and restores it to recompute.
Fails: another thread draws during the forward pass or the recompute. Dropout is then replayed with the wrong
    mask, and the gradients are silently wrong.
Change: on the CPU, where the generator has moved between two of a block's draws, the checkpoint keeps the
    state that it found, and its recompute sets that state again. Draws on a GPU cannot be seen, so there a
    backward pass raises if another thread has seeded, restored or run a checkpoint meanwhile; a plain draw
    there stays unnoticed. Seeds and restores keep torch's meaning.
Assumes: a block makes the same draws on its own thread in both passes; if not, it may raise. A hand-written
    checkpoint saves in an autograd.Function's forward, and restores that very tensor in its backward.
"""

import collections
import itertools
import logging
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._prims import rng_prims
from torch.utils import checkpoint

from ..editing.edits import PACKAGE, Attribute, Edits
from ..editing.templates import inside
from ..services import draws, threads
from ..services.draws import SHARED, as_bytes
from ..services.scopes import Scope, new_list
from ..services.threads import NO_BACKWARD, backward_pass
from ..services.waits import Holding, TimedLock

SEED_BYTES = 8  # a state begins with its seed
# Other threads wait for a block's draw only so that they do not get the same numbers. Gradients do not
# depend on it, so a wait gives up after a second, without a warning. The `users` hold the lock or want it.
_block_draws = TimedLock(None, seconds=1)
_uses = itertools.count(1)
_last_use: dict[int, int] = {}  # by thread, the number of its latest draw, seed or restore
_has_logged = threading.Event()


def apply(edits: Edits) -> None:
    edits.needs(draws.apply)
    edits.needs(threads.apply)
    edits.listen(draws.around_draw, _draw)
    edits.listen(draws.on_call, _hear)
    edits.listen(threads.on_start, _thread_starts)

    # The reentrant form. Grad is off inside it, but its node has next_functions only if it was on outside.
    saving = {"torch.get_rng_state(": "_block.saved(...)"}
    keeping = {"ctx.inputs = []": "...\nctx._guard_block = _block"}
    first = inside("shared_generator.Block(bool(ctx.next_functions))", "_block")
    again = inside("shared_generator.Block(True, getattr(ctx, '_guard_block', None))", "_again")
    edits.rewrite(checkpoint, "CheckpointFunction.forward", saving, keeping, first)
    edits.rewrite(checkpoint, "CheckpointFunction.backward", {"with torch.random.fork_rng(": again})

    # The non-reentrant form has both passes in one function.
    keeping = {"with _checkpoint_hook(": "_block.saved_tensors = new_frame.weak_holders\n..."}
    first = inside("shared_generator.Block(torch.is_grad_enabled())", "_block")
    again = inside("shared_generator.Block(True, _block)", "_again")
    edits.rewrite(
        checkpoint, draws.NON_REENTRANT, saving, keeping, {"with torch.random.fork_rng(": again}, first
    )
    edits.add(Attribute(type(rng_prims.run_and_save_rng_state), "__call__"), _ending_after_each_call)

    saving = {"default_generator.get_state(": "_guard.shared_generator.gpu_saved(default_generator, ...)"}
    edits.rewrite(torch.cuda.random, "get_rng_state", saving)
    writing = "_guard.shared_generator.write_to_gpu(default_generator, lambda: ...)"
    for function in ("manual_seed", "manual_seed_all"):
        edits.rewrite(torch.cuda.random, function, {"default_generator.manual_seed(": writing})
    edits.rewrite(torch.cuda.random, "set_rng_state", {"default_generator.set_state(": writing})


# The CPU's generator. A pass belongs to the tensor that its checkpoint saved, and dies with it.


class _Mine(threading.local):
    def __init__(self) -> None:
        self.passes: list[Any] = []  # weak references, the innermost last


_mine = _Mine()


class _Pass:
    """One thread's run through a block."""

    is_hand_written = False

    def __init__(self, state: bytes, writes: int = 0, draws_before: int = 0) -> None:
        self.state = state  # as this pass has left the generator
        self.writes = writes  # its seeds and restores
        self.draws = draws_before
        self.backward_pass = backward_pass()
        self.is_over = False
        if threads.has_others():
            draws.register_kernels()
        # Draws are seen only through the kernels, which a program with one thread does not have.
        self.is_seen = bool(draws.kernels)
        self.seen_from: tuple[bytes, int] | None = None  # its state and writes, if a thread started midway

    def begin(self) -> None:
        _mine.passes.append(weakref.ref(self))


class _Forward(_Pass):
    """Keeps the state before each draw that did not start where the last one had ended.

    Args:
        is_hand_written: then there is no hook at its end, and it may run on through several Functions.
    """

    def __init__(self, state: bytes, is_hand_written: bool) -> None:
        super().__init__(state)
        self.is_hand_written = is_hand_written
        self.start_states: dict[int, bytes] = {}  # by the number of the draw
        self.ends: dict[int, None] = {}  # the numbers of draws after which a recompute may stop early
        self.progress: Callable[[], int] = torch.autograd._get_sequence_nr
        self.last_progress = -1
        self.saves = collections.deque[Any]()  # weak references to each _Saved of a hand-written one

    def before_draw(self, found: bytes) -> bytes:
        if self.is_seen:
            self.look_for_an_end()
            if found != self.state:
                self.start_states[self.draws] = found
            self.draws += 1
        return found

    def look_for_an_end(self) -> None:
        """Torch's recompute stops at its last saved tensor. A hand-written one may stop at any new node."""
        if self.progress() != self.last_progress:
            self.last_progress = self.progress()
            if not self.is_hand_written:
                self.ends.clear()
            self.ends[self.draws] = None

    def add_save(self, saved: "_Saved") -> None:
        """Also forget whatever came before the oldest save that can still be restored."""
        if saved.start[0] != self.state:
            self.state = b""  # replays can now come to the next draw from two states, so it must be noted
        self.ends[self.draws] = None
        self.saves.append(weakref.ref(saved))
        while not (oldest := self.saves[0]()):
            self.saves.popleft()
        for by_draw in (self.start_states, self.ends):
            while by_draw and (first := next(iter(by_draw))) < oldest.start[-1]:
                del by_draw[first]


class _Saved:
    """Kept with a saved state: where each pass had left the generator, and which one can be replayed."""

    def __init__(self, forward: _Forward | None, state: torch.Tensor) -> None:
        self.states = {weakref.ref(each): each.state for each in _passes()}
        self.backward_pass = backward_pass()
        self.forward = forward
        self.recompute: _Recompute | None = None
        if forward:
            self.start = as_bytes(state), forward.writes, forward.draws
            self.was_seen = forward.is_seen


class _Recompute(_Pass):
    """Starts each draw from the state that the forward pass started it from."""

    def __init__(self, forward: _Forward, saved: _Saved) -> None:
        super().__init__(*saved.start)
        self.forward = forward
        self.is_counting = saved.was_seen  # only the draws that the forward pass counted
        self.has_set_a_state = False
        self.earlier_error = id(sys.exception())  # only its id, since an error holds on to many frames
        # Other threads' uses count from this one on: all of them, or those since this recompute began.
        self.first_use = 0 if saved.was_seen else next(_uses)
        if self.is_seen and not saved.was_seen:  # another thread may have drawn while the kernels came
            draws.set_state(SHARED, self.state)

    def before_draw(self, found: bytes) -> bytes:
        wanted = self.state
        self.is_counting |= self.forward.seen_from == (self.state, self.writes)
        if self.is_counting:
            wanted = self.forward.start_states.get(self.draws, wanted)
            self.draws += 1
        # A block can move the generator past our hooks, as with default_generator.manual_seed, and that must
        # stand unless another thread has been seen to use it. An unseen draw that the forward pass did not
        # have is never the block's: it was under way on another thread when the kernels came.
        may_be_own = not self.is_counting or wanted[:SEED_BYTES] != found[:SEED_BYTES]
        if may_be_own and not self._has_another_thread_acted():
            return found
        self.has_set_a_state |= wanted != found
        return wanted

    def _has_another_thread_acted(self) -> bool:
        me = threading.get_ident()
        return any(use > self.first_use for thread, use in _last_use.copy().items() if thread != me)

    def finish(self) -> None:
        self.is_over = True
        fits = not self.is_counting or self.draws == self.forward.draws or self.draws in self.forward.ends
        if self.has_set_a_state and not fits and _may_raise(self.earlier_error):
            raise RuntimeError(
                "fxlab.guard: another thread used the random generator during this checkpoint, and the block "
                "made other draws in its recompute than in its forward pass. Its gradients would be wrong. "
                "Make the same draws, on the same threads, in both passes."
            )


def _may_raise(earlier_error: int) -> bool:
    """Not over an error that is ending the recompute, such as Ctrl-C."""
    error = sys.exception()
    return id(error) == earlier_error or isinstance(error, checkpoint._StopRecomputationError)


def _passes() -> list[Any]:
    """This thread's passes. A backward pass inside a block is not part of that block."""
    passes = [each for reference in _mine.passes if (each := reference()) and not each.is_over]
    if not draws.in_function_forward():
        passes = [each for each in passes if not each.is_hand_written]
    _mine.passes = list(map(weakref.ref, passes))
    return [each for each in passes if each.backward_pass == backward_pass()]


def _draw(draw: Callable[[Any], Any]) -> Any:
    _last_use[threading.get_ident()] = next(_uses)
    if _mine.passes and (passes := _passes()):
        return Holding(_block_draws).run(_draw_in_block, draw, passes)
    if _block_draws.users:
        Holding(_block_draws).wait()
    return draw(SHARED)


def _draw_in_block(draw: Callable[[Any], Any], passes: list[Any]) -> Any:
    """Draw from a copy, so that no other thread can come between the look at the state and the draw."""
    starts = [number for number, each in enumerate(passes) if isinstance(each, _Recompute)]
    passes = passes[max(starts, default=0) :]  # a recompute's draws are not those of the blocks around it
    state = found = draws.state_of(SHARED)
    for each in passes:
        state = each.before_draw(state)
    copy = draws.set_state(torch.Generator(), state)
    drawn = draw(copy)
    left = copy.get_state()
    if draws.state_of(SHARED) == found:  # another thread's seed or restore meanwhile must not be lost
        SHARED.set_state(left)
    for each in passes:
        each.state = as_bytes(left)
    return drawn


def _hear(verb: str, value: Any) -> None:
    if draws.current() is not SHARED:
        return
    if verb == "save":
        _hear_save(value)
        return
    if draws.kernels:
        _last_use[threading.get_ident()] = next(_uses)
    for each in _passes():
        each.writes += 1
    if verb == "restore":
        _hear_restore(value)
        return
    _log_shared_seeds()
    for each in _passes():
        each.state = as_bytes(torch.Generator().manual_seed(value).get_state())


def _hear_save(state: torch.Tensor) -> None:
    forward = None
    if draws.in_function_forward():
        forward = next((each for each in _passes() if each.is_hand_written and each.is_seen), None)
        if forward is None:
            forward = _Forward(as_bytes(state), is_hand_written=True)
            forward.begin()
    if _mine.passes or backward_pass() != NO_BACKWARD:
        saved = _kept_with(state)["_guard_saved"] = _Saved(forward, state)
        if forward:
            forward.add_save(saved)


def _hear_restore(state: torch.Tensor) -> None:
    """A backward pass begins a recompute by restoring the forward's state, and ends it by restoring again."""
    saved = _kept_with(state).get("_guard_saved")
    # A Function's forward may also restore a state for itself, even while it runs inside a backward pass.
    is_in_forward = saved and saved.backward_pass == backward_pass() and draws.in_function_forward()
    if saved and saved.forward and backward_pass() != NO_BACKWARD and not is_in_forward:
        saved.recompute = _Recompute(saved.forward, saved)
        saved.recompute.begin()
        return
    for each in _passes():
        if saved and weakref.ref(each) in saved.states:  # as at the end of a fork_rng inside the block
            each.state = saved.states[weakref.ref(each)]
        elif saved and saved.backward_pass == each.backward_pass and isinstance(each, _Recompute):
            each.finish()  # this state was saved just before the recompute
        else:
            each.state = as_bytes(state)


def _kept_with(state: torch.Tensor) -> dict[str, Any]:
    """A tensor's own attributes would be saved to disk and copied with it. Those of its storage are not."""
    with torch._C.DisableTorchFunction():
        return vars(state.untyped_storage())


def _thread_starts(thread: threading.Thread) -> None:
    """Called on the thread that starts it. The program's second thread may start in the middle of a block."""
    unseen = [each for each in _passes() if not each.is_seen]
    if unseen and not threads.is_torchs(thread):
        state = as_bytes((draws.mine.copy or SHARED).get_state())  # without the draws of a compile
        draws.register_kernels()
        for each in unseen:
            each.is_seen = True
            each.state = state
            each.seen_from = state, each.writes


def _ending_after_each_call(call: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled checkpoint saves a state for each random operator, and replays only that one."""

    def run_and_save(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        for each in _passes():
            if each.is_hand_written:
                each.ends[each.draws] = None
        return result

    return run_and_save


def _log_shared_seeds() -> None:
    if _has_logged.is_set() or draws.own_generator or backward_pass() != NO_BACKWARD:
        return
    vars(threading.current_thread())["_guard_has_seeded"] = True
    if sum("_guard_has_seeded" in vars(thread) for thread in threading.enumerate()) > 1:
        _has_logged.set()
        logging.getLogger(PACKAGE).warning(
            "fxlab.guard: two threads have each set a seed, but all threads share one generator, as on plain "
            "torch. To keep their seeds apart, pass own_rng=True to install(), or --own-rng to fxlab exec."
        )


# Torch's own checkpoints, whose passes have a known end, and the generators of their GPUs.


class Block(Scope):
    """The forward pass of one of torch's checkpoints, or else the recompute of that `first` pass.

    Block.mine() is this thread's innermost one. end() runs a second time if Ctrl-C interrupts it.
    """

    under_way = new_list()

    def __init__(self, has_grad: bool, first: "Block | None" = None) -> None:
        self.has_grad = has_grad
        self.first = first
        # Blocks inside one another share this, even if a recompute runs on autograd's device thread.
        relative = Block.mine() or first
        self.family: object = relative.family if relative else object()
        self.forward: _Forward | None = None
        self.saved_tensors: list[Any] = []
        self.gpus: dict[Any, bytes] = {}  # each GPU's generator, and its state after the last save or write
        self.moved: set[Any] = set()  # those that something has drawn from
        self.raced: set[Any] = set()
        self.earlier_error = id(sys.exception())

    def saved(self, state: torch.Tensor) -> torch.Tensor:
        """The checkpoint has saved this `state` of the CPU's generator."""
        if self.has_grad:
            self.forward = _Forward(as_bytes(state), is_hand_written=False)
            self.forward.progress = lambda: len(self.saved_tensors)
            self.forward.begin()
        _kept_with(state)["_guard_saved"] = _Saved(self.forward, state)
        return state

    def end(self) -> None:
        if self.forward:
            self.forward.look_for_an_end()
            self.forward.is_over = True
            self.forward = None  # or the two would keep each other alive
        if self not in self.under_way:
            return
        super().end()
        for generator in list(self.gpus):
            self.look_at(generator)
        if not self.first or not _may_raise(self.earlier_error):
            return
        for generator in self.moved & self.first.moved & (self.raced | self.first.raced):
            raise RuntimeError(
                f"fxlab.guard: this checkpoint's block draws random numbers on {generator.device}. During "
                "one of its passes another thread seeded or restored that generator, or ran a checkpoint "
                "there, so the gradients could be wrong. Give each thread a GPU of its own, and seed only "
                "that one; or hold one lock around each whole step; or use processes."
            )

    def look_at(self, generator: Any) -> None:
        if as_bytes(generator.get_state()) != self.gpus[generator]:
            self.moved.add(generator)


def gpu_saved(generator: Any, state: torch.Tensor) -> torch.Tensor:
    block = Block.mine()
    if block and block.has_grad and generator not in block.gpus and draws.mine.copy is None:
        block.gpus[generator] = as_bytes(state)
        for other in Block.under_way.copy():
            if other.family is not block.family and generator in other.gpus:
                other.raced.add(generator)
                block.raced.add(generator)
    return state


def write_to_gpu(generator: Any, write: Callable[[], object]) -> None:
    """Seed or restore a GPU's `generator`. A write that changes nothing is no race."""
    blocks = [block for block in Block.under_way.copy() if generator in block.gpus]
    for block in blocks:
        block.look_at(generator)
    before = as_bytes(generator.get_state()) if blocks else None
    write()
    own = Block.mine()
    for block in blocks:
        block.gpus[generator] = as_bytes(generator.get_state())
        if block.gpus[generator] != before and not (own and own.family is block.family):
            block.raced.add(generator)
