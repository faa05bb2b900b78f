"""A compile no longer rewinds the random generators past another thread's draws.

Torch: a compile saves each generator's state and writes it back at the end, to hide its own draws.
Fails: another thread draws in between, and after the compile draws the same numbers again.
Change: once other threads exist, a compile draws from a private copy of torch's CPU generator, and never
    writes the shared one. In the short steps that DRAWERS lists, it draws from a copy of Python's too. CUDA's
    cannot be redirected, so it restores that only around the steps in GPU_DRAWERS. With no other thread, a
    compile does as plain torch does.
Assumes: beside other threads, a compile draws from Python's or CUDA's generator only in those steps.
"""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame, utils
from torch._dynamo.variables import misc, user_defined
from torch._functorch import aot_autograd
from torch.fx import GraphModule

from . import generators, python_random
from .edits import Edits
from .import_hook import rewrite_later
from .rewriting import BODY, rewrite

# Where a compile runs the user's code, and on what condition.
DRAWERS = (
    ("torch._dynamo.variables.nn_module", "initialize_lazy_module", "True"),
    ("torch._dynamo.variables.functions", "invoke_and_store_as_constant", "True"),
    ("torch._dynamo.symbolic_convert", "InstructionTranslatorBase.IMPORT_NAME", "True"),
    ("torch._dynamo.utils", "run_node", "_guard_is_users(node, args)"),
    (
        "torch.fx.experimental.symbolic_shapes",
        "PropagateUnbackedSymInts.run_node",
        "_guard_is_users(n, self.fetch_args_kwargs_from_env(n)[0])",
    ),
    ("torch.autograd.function", "BackwardCFunction.apply", "True"),
)
# Where it draws on a real GPU, and whether it throws the numbers away.
GPU_DRAWERS = (
    ("torch._dynamo.variables.nn_module", "initialize_lazy_module", False),
    ("torch._dynamo.variables.functions", "invoke_and_store_as_constant", False),
    ("torch._dynamo.testing", "rand_strided", True),
    ("torch._inductor.fx_passes.pad_mm", "_should_pad", True),
    ("torch._inductor.compile_fx", "cudagraphify_impl", True),
)
UNLESS_BESIDE_THREADS = "None if _guard_rng.states else ..."


class _Mine(threading.local):
    # None outside a compile, and empty in one that began alone. Else the compile's own states, by generator.
    states: dict[str, Any] | None = None
    last_saved = not_to_restore = None  # what Python's getstate() returned


_mine = _Mine()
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

    hooks = {"_guard_rng": _mine, "_guard_own_python": _own_python, "_guard_is_users": _is_users}
    for module, function, condition in DRAWERS:
        redirecting = {BODY: f"with _guard_own_python(_guard_rng.states and {condition}): ..."}
        rewrite_later(edits, module, function, redirecting, **hooks)
    for module, function, is_thrown_away in GPU_DRAWERS:
        swapping = {BODY: f"with _guard_own_gpu({is_thrown_away}): ..."}
        rewrite_later(edits, module, function, swapping, _guard_own_gpu=_own_gpu)
    # Dynamo itself calls one of `random`'s functions for an example value, and reads its state.
    example = {"fn(": "_guard_on_own_python(fn)(*args, **kwargs)"}
    rewrite(edits, user_defined, "call_random_fn", example, _guard_on_own_python=_on_own_python)
    reading = {"rand.getstate": "_guard_on_own_python(...)"}
    rewrite(edits, misc, "RandomVariable.__init__", reading, _guard_on_own_python=_on_own_python)
    starting = {BODY: "if _guard_compiles and not _guard_in_dynamo(): _guard_thread_starts()\n..."}
    hooks = {"_guard_thread_starts": _thread_starts}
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
    outer = _mine.states
    if outer is None:
        others = generators.has_company()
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
            generators.started_by_compiles.update(threading.enumerate())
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


def _python_copy() -> random.Random | None:
    """This compile's copy of Python's generator, if it has company."""
    states = _mine.states or {}
    if states.get("python", True) is None:
        states["python"] = python_random.copy()
    return states.get("python")


def _own_python(is_needed: object) -> contextlib.AbstractContextManager[None]:
    copy = _python_copy() if is_needed else None
    return python_random.redirected(copy) if copy else contextlib.nullcontext()


def _on_own_python(method: Any) -> Any:
    copy = _python_copy() if getattr(method, "__self__", None) is python_random.SHARED else None
    return getattr(copy, method.__name__) if copy else method


@contextlib.contextmanager
def _own_gpu(is_thrown_away: bool) -> Iterator[None]:
    """Put the compile's own state in the current GPU's generator, for one step. No GPU has run this."""
    states, gpu = _mine.states, torch.cuda.random
    if not (states and torch.cuda.is_initialized()):
        yield
        return
    with generators.no_modes():
        shared = gpu.get_rng_state()
        if is_thrown_away:  # so that what another thread draws on this GPU meanwhile does not come again
            gpu.seed()
        elif states["cuda"] is not None:
            gpu.set_rng_state(states["cuda"])
    try:
        yield
    finally:
        with generators.no_modes():
            if not is_thrown_away:
                states["cuda"] = gpu.get_rng_state()
            gpu.set_rng_state(shared)


def _muted_here() -> Callable[..., None]:
    """AOTAutograd turns this setter off for a while. Other threads need it, to replay dropout."""
    me, real = threading.get_ident(), torch.cuda.set_rng_state
    return lambda *args, **kwargs: None if threading.get_ident() == me else real(*args, **kwargs)
