"""A compile no longer rewinds the random generators past another thread's draws.

Torch: a compile saves each generator's state and writes it back at the end, to hide its own draws.
Fails: another thread draws in between, and after the compile draws the same numbers again.
Change: once other threads exist, a compile draws from a private copy of torch's CPU generator, and never
    writes the shared one. Python's and CUDA's generators cannot be redirected, so it restores those only
    around each of the short steps in DRAWERS. With no other thread, a compile does as plain torch does.
Assumes: beside other threads, a compile draws from Python's or CUDA's generator only in those steps.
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
from torch.fx import GraphModule

from . import generators
from .edits import Edits
from .import_hook import rewrite_later
from .rewriting import BODY, rewrite

# Where a compile runs the user's code, or uses real random numbers itself; and on what condition.
DRAWERS = (
    ("torch._dynamo.variables.nn_module", "initialize_lazy_module", "True"),
    ("torch._dynamo.variables.functions", "invoke_and_store_as_constant", "True"),
    ("torch._dynamo.variables.user_defined", "call_random_fn", "True"),
    ("torch._dynamo.variables.misc", "RandomVariable.__init__", "True"),
    ("torch._dynamo.symbolic_convert", "InstructionTranslatorBase.IMPORT_NAME", "True"),
    ("torch._dynamo.utils", "run_node", "_guard_is_users(node, args)"),
    (
        "torch.fx.experimental.symbolic_shapes",
        "PropagateUnbackedSymInts.run_node",
        "_guard_is_users(n, self.fetch_args_kwargs_from_env(n)[0])",
    ),
    # Flex attention's backward takes long to trace, and other threads' draws would repeat meanwhile.
    (
        "torch.autograd.function",
        "BackwardCFunction.apply",
        "'flex_attention' not in self._forward_cls.__module__",
    ),
    ("torch._dynamo.testing", "rand_strided", "True"),
    ("torch._inductor.fx_passes.pad_mm", "_should_pad", "True"),
    ("torch._inductor.compile_fx", "cudagraphify_impl", "True"),
)
UNLESS_BESIDE_THREADS = "None if _guard_rng.states else ..."


class _Mine(threading.local):
    # None outside a compile, and empty in one that began alone. Else the compile's own states, by generator.
    states: dict[str, Any] | None = None
    is_swapped = False
    last_saved = not_to_restore = None  # what Python's getstate() returned


_mine = _Mine()
_started_by_compiles: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # Inductor's pool, for one
_lone_compiles: list[None] = []  # an item for each compile under way that began with no other thread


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

    hooks = {"_guard_rng": _mine, "_guard_own_states": _own_states, "_guard_is_users": _is_users}
    for module, function, condition in DRAWERS:
        swapping = {BODY: f"with _guard_own_states(_guard_rng.states and {condition}): ..."}
        rewrite_later(edits, module, function, swapping, **hooks)
    starting = {BODY: "if _guard_compiles and not _guard_in_dynamo(): _guard_thread_starts()\n..."}
    hooks = {"_guard_thread_starts": _thread_starts, "_guard_in_dynamo": torch.compiler.is_dynamo_compiling}
    rewrite(edits, threading, "Thread.start", starting, _guard_compiles=_lone_compiles, **hooks)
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
        if others:
            generators.register_kernels()
        else:
            _lone_compiles.append(None)
    try:
        yield
    finally:
        if _mine.states:
            _mine.not_to_restore = saved_by_cpp
        elif outer is None:
            _lone_compiles.pop()
            _started_by_compiles.update(set(threading.enumerate()) - me)
        _mine.states = outer


def _thread_starts() -> None:
    """A thread that the user's code starts in the middle of a compile may draw. Torch's helpers do not."""
    if not generators.is_called_by("torch.", "tqdm."):
        generators.switch_to_the_copy()


def _is_users(node: Any, arguments: Any = ()) -> bool:
    """Whether a graph's node runs the user's Python: itself, or in a body such as a branch of cond."""
    package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    bodies = [part for body in arguments if isinstance(body, GraphModule) for part in body.modules()]
    inner = [inner for body in bodies if isinstance(body, GraphModule) for inner in body.graph.nodes]
    return package not in ("torch", "_operator", "builtins", "math") or any(map(_is_users, inner))


def _own_states(is_needed: object) -> contextlib.AbstractContextManager[None]:
    return _swapped_in(_mine.states) if is_needed and not _mine.is_swapped else contextlib.nullcontext()


@contextlib.contextmanager
def _swapped_in(states: Any) -> Iterator[None]:
    """Put the compile's own `states` in the shared generators, for one step."""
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
    with generators.no_modes():
        wanted, states[name] = states[name], get()
        if wanted is not None:
            put(wanted)


def _muted_here() -> Callable[..., None]:
    """AOTAutograd turns this setter off for a while. Other threads need it, to replay dropout."""
    me, real = threading.get_ident(), torch.cuda.set_rng_state
    return lambda *args, **kwargs: None if threading.get_ident() == me else real(*args, **kwargs)
