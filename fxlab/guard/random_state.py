"""A compile no longer rewinds the random generators past another thread's draws.

Torch: a compile saves each generator's state and writes it back at the end, to hide its own draws.
Fails: another thread draws in between, and after the compile draws the same numbers again.
Change: a compile draws from a private copy of torch's CPU generator, so the shared one is never written.
    Python's and CUDA's generators cannot be redirected. A compile that begins with no other thread alive
    restores them as torch does. Otherwise it restores them only round each of the short steps in DRAWERS.
Assumes: beside other threads, a custom backend draws from neither of those two.
"""

import contextlib
import random
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame, utils
from torch._functorch import aot_autograd

from . import generators
from .edits import Edits
from .import_hook import rewrite_later
from .rewriting import BODY, rewrite

# Where a compile runs the user's code, or draws real numbers itself. The last item says which code runs.
DRAWERS = (
    ("torch._dynamo.variables.nn_module", "initialize_lazy_module", ""),
    ("torch._dynamo.variables.functions", "invoke_and_store_as_constant", ""),
    ("torch._dynamo.variables.user_defined", "call_random_fn", ""),
    ("torch._dynamo.symbolic_convert", "InstructionTranslatorBase.IMPORT_NAME", ""),
    ("torch._dynamo.utils", "run_node", "node.target"),
    ("torch.fx.experimental.symbolic_shapes", "PropagateUnbackedSymInts.run_node", "n.target"),
    ("torch._dynamo.testing", "rand_strided", ""),
    ("torch._inductor.fx_passes.pad_mm", "_should_pad", ""),
    ("torch._inductor.compile_fx", "cudagraphify_impl", ""),
)
UNLESS_BESIDE_THREADS = "None if _guard_rng.states else ..."


class _Mine(threading.local):
    # None outside a compile, and empty in one that began alone. Else the compile's own states, by generator.
    states: dict[str, Any] | None = None
    is_swapped = False
    last_saved = not_to_restore = None  # what Python's getstate() returned


_mine = _Mine()
_started_by_compiles: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # Inductor's pool, for one


def apply(edits: Edits) -> None:
    generators.route_draws(edits)
    hooks = {"_guard_rng": _mine, "_guard_compiling": _compiling, "_guard_copy": generators.private_copy}
    in_compile = {BODY: "with _guard_copy(), _guard_compiling('python', 'cuda'): ..."}
    in_compile["torch.cuda.set_rng_state("] = UNLESS_BESIDE_THREADS
    if "setstate" in convert_frame.preserve_global_state(int).__code__.co_names:
        in_compile["random.setstate("] = UNLESS_BESIDE_THREADS
    else:
        _intercept_cpp_restore(edits)
    rewrite(edits, convert_frame, "preserve_global_state.<locals>._fn", in_compile, **hooks)

    preserving = {BODY: "with _guard_copy(), _guard_compiling('cuda'): ..."}
    preserving["torch.cuda.set_rng_state("] = UNLESS_BESIDE_THREADS
    if "device_module" in utils.preserve_rng_state.__wrapped__.__code__.co_varnames:
        preserving["device_module.set_rng_state("] = UNLESS_BESIDE_THREADS
    rewrite(edits, utils, "preserve_rng_state", preserving, **hooks)

    for module, function, target in DRAWERS:
        swapping = {BODY: f"with _guard_own_states({target}): ..."}
        rewrite_later(edits, module, function, swapping, _guard_own_states=_own_states)
    muted = "patch('torch.cuda.set_rng_state', {})"
    muting = {muted.format("lambda *args: None"): muted.format("_guard_muted()")}
    rewrite(edits, aot_autograd, "create_aot_state", muting, _guard_muted=_muted_here)


def _intercept_cpp_restore(edits: Edits) -> None:
    """From 2.12 dynamo's C++ calls getstate() just before it calls into Python, and setstate() just after."""
    state = "(self.VERSION, super().getstate(), self.gauss_next)"
    saving = {f"return {state}": f"return _guard_saving({state})"}
    rewrite(edits, random, "Random.getstate", saving, _guard_saving=_saving)
    dropping = {BODY: "if self is _inst and _guard_drops(state): return\n..."}
    rewrite(edits, random, "Random.setstate", dropping, _guard_drops=_drops)
    called = {BODY: "with _guard_compiling('python', 'cuda', saved_by_cpp=_guard_rng.last_saved): ..."}
    rewrite(edits, convert_frame, "CatchErrorsWrapper.__call__", called)


def _saving(state: Any) -> Any:
    _mine.last_saved = state
    return state


def _drops(state: object) -> bool:
    unwanted, _mine.not_to_restore = _mine.not_to_restore, None
    return state is unwanted and state is not None


@contextlib.contextmanager
def _compiling(*names: str, saved_by_cpp: Any = None) -> Iterator[None]:
    outer, me = _mine.states, {threading.current_thread()}
    if outer is None:
        others = set(threading.enumerate()) - me - set(_started_by_compiles)
        _mine.states = dict.fromkeys(names if others else ())
    try:
        yield
    finally:
        if _mine.states:
            _mine.not_to_restore = saved_by_cpp
        elif outer is None:
            _started_by_compiles.update(set(threading.enumerate()) - me)
        _mine.states = outer


@contextlib.contextmanager
def _own_states(target: object = _mine) -> Iterator[None]:
    """Swap the compile's own states in for one step. A graph node that is one of torch's does not draw."""
    package = (getattr(target, "__module__", None) or "torch").partition(".")[0]
    states = _mine.states
    if not states or _mine.is_swapped or package in ("torch", "_operator", "builtins", "math"):
        yield
        return
    with contextlib.ExitStack() as stack:
        _mine.is_swapped = True
        stack.callback(setattr, _mine, "is_swapped", False)
        for name in states:
            if name == "python" or torch.cuda.is_initialized():  # CUDA's has not run on a GPU
                stack.callback(_swap, states, name)
                _swap(states, name)
        yield


def _swap(states: dict[str, Any], name: str) -> None:
    module: Any = torch.cuda.random
    get, put = (
        (random.getstate, random.setstate)
        if name == "python"
        else (module.get_rng_state, module.set_rng_state)
    )
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        wanted, states[name] = states[name], get()
        if wanted is not None:
            put(wanted)


def _muted_here() -> Callable[..., None]:
    """AOTAutograd turns this setter off for a while. Other threads need it, to replay dropout."""
    me, real = threading.get_ident(), torch.cuda.set_rng_state
    return lambda *args, **kwargs: None if threading.get_ident() == me else real(*args, **kwargs)
