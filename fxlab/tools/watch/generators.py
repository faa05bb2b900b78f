"""One rule for the random generators that threads share: torch's, Python's and NumPy's.

Seeding, fork_rng, checkpointing and compiles all end in a write to a generator's state. A thread that has
just saved or written that state is paused. Any change meanwhile, or a second write, is another thread's.
With own_rng a worker's calls go to a generator that is not shared, so they are not paused.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import gc
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ...guard.services.draws import as_bytes, in_function_forward
from ...guard.services.threads import NO_BACKWARD, backward_pass
from . import patching, spans, watcher
from .call_sites import is_fxlabs, own_line
from .installed_guard import installed_guard, is_patched
from .record import counts
from .shared_generators import NUMPY, PYTHON, Shared, note_who_runs, of_torch, torchs_in_use
from .threads import Party, name_of, other_threads

NAMES = {"cpu": "torch's", "cuda": "CUDA's", "python": "Python's", "numpy": "NumPy's"}
TORCH_CALLS = {
    "get_state": "saved",
    "manual_seed": "seeded",
    "seed": "seeded",
    "set_state": "restored",
    "graphsafe_set_state": "restored",  # by a compiled checkpoint on a GPU
}
NUMPY_CALLS = {"get_state": "saved", "seed": "seeded", "set_state": "restored"}
PYTHON_CALLS = {"getstate": "saved", "seed": "seeded", "setstate": "restored"}
GO_BETWEENS = (
    "torch.random.",
    "torch.cuda.",
    "random.",
    "contextlib.",
    "torch._compile.",  # dynamo wraps torch.manual_seed
    "torch._dynamo.eval_frame.",
)
COMPILERS = ("torch._dynamo", "torch._inductor", "torch._functorch")


def _caller() -> str:
    """The module that asked for the save or the write."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if not (is_fxlabs(frame.f_code.co_filename) or f"{module}.".startswith(GO_BETWEENS)):
            return module
    return ""


class _Mine(threading.local):
    def __init__(self) -> None:
        # By generator, the other thread that used it: since this one saved it, and during its last compile.
        self.since_save: dict[Shared, Party] = {}
        self.in_compile: dict[Shared, Party] = {}


_mine = _Mine()
_overtaken: dict[Shared, Party] = {}  # by generator, who used it after a checkpoint's save


def listen() -> None:
    """Hear and judge each save, seed and restore, for `fxlab check`."""
    # A job may call torch.default_generator's methods itself, so those are what we hook. Python allows
    # no assignment to a type that is written in C, except through the dict behind its __dict__.
    (methods,) = gc.get_referents(vars(torch.Generator))
    for name, verb in TORCH_CALLS.items():
        methods[name] = patching.wrapped(functools.partial(_torch_call, verb), methods[name])
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Generator))
    patching.attach("numpy.random", lambda edits: edits.once_imported("numpy.random", _listen_to_numpy))
    for name in PYTHON_CALLS:
        # The guard may drop a call of Python's setter, so writes are heard only if they run to their end.
        hear = f"if self is _inst: _watch_python({name!r})"
        body = f"try: ...\nfinally:\n {hear}" if name == "getstate" else f"_watch_look()\n...\n{hear}"
        patching.insert("random", f"Random.{name}", body, _watch_python=_python_call, _watch_look=PYTHON.look)


def _listen_to_numpy(module: Any) -> None:
    for name, verb in NUMPY_CALLS.items():
        patching.wrap(module, name, functools.partial(_call, NUMPY, verb))


def _torch_call(verb: str, original: Any, generator: Any, *args: Any) -> Any:
    if not is_fxlabs(sys._getframe(2).f_code.co_filename):
        if generator in (torch.default_generator, *torch.cuda.default_generators):
            return _call(of_torch(generator), verb, original, generator, *args)
        _count(verb)
    return original(generator, *args)


def _call(shared: Shared, verb: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    shared.look()
    result = original(*args, **kwargs)
    _heard(shared, verb, _caller())
    return result


def _python_call(name: str) -> None:
    # Dynamo's C++ saves and restores this generator, on behalf of a frame whose code has no such call.
    is_called_by_name = name == "seed" or name in sys._getframe(2).f_code.co_names
    _heard(PYTHON, PYTHON_CALLS[name], _caller() if is_called_by_name else COMPILERS[0])


def _count(verb: str) -> None:
    if verb != "saved" and other_threads() and not spans.mine():
        counts["generator_writes"] += 1


def _heard(shared: Shared, verb: str, caller: str) -> None:
    """This thread has just saved, seeded or restored a `shared` generator, for the module `caller`."""
    if caller.startswith(COMPILERS) or spans.mine():
        _in_compile(shared, verb)
    elif caller == "torch.utils.checkpoint":
        pass  # it saves and restores whether or not its block draws, so checkpoints.py judges the harm
    elif in_function_forward() or backward_pass() != NO_BACKWARD:
        _in_checkpoint(shared, verb)
    elif verb == "saved":
        _mine.since_save[shared] = shared.pause(verb)
    else:
        _after_write(shared, verb)


def _in_compile(shared: Shared, verb: str) -> None:
    if verb == "restored" and (other := _mine.in_compile.pop(shared, None)):
        what = f"compiled, which rewound another thread's draws from {NAMES[shared.name]} generator"
        watcher.report("draws-rewound", what, **other)
    elif verb == "saved" and not any(span.held for span in spans.mine()):
        _mine.in_compile.clear()  # this is another compile


def _in_checkpoint(shared: Shared, verb: str) -> None:
    """A compiled or hand-written one. If a pause lets another thread in, no replay may go on."""
    counts.update(checkpoints=bool(other_threads()))
    if shared.name == "cpu" and verb != "seeded" and is_patched("shared_generator"):
        return
    if other := _overtaken.get(shared) or shared.pause(verb):
        _overtaken[shared] = other
        if verb != "saved":
            what = f"{verb} {NAMES[shared.name]} generator in a checkpoint while another thread used it"
            watcher.stop_at("checkpoint-mismatch", what, own_line(), generator=shared.name, **other)


def _after_write(shared: Shared, verb: str) -> None:
    _count(verb)
    if verb == "seeded":
        kind, other, shared.is_drawn_from = "seed-clash", None, False
    else:
        kind, other = "draws-rewound", _mine.since_save.pop(shared, None)
    is_worker = threading.current_thread() is not threading.main_thread()
    if shared.name == "cpu" and is_worker and "own_rng" in installed_guard().get("options", ()):
        what = f"{verb} torch.default_generator, which with own_rng only the main thread draws from"
        watcher.report(kind, what, generator="cpu")
    elif other := other or shared.pause(verb):
        what = f"{verb} {NAMES[shared.name]} random generator while another thread was using it"
        where = {"thread": name_of(), "line": own_line(), **other}
        # A seed for a generator that nobody draws from does no harm, so the report waits for a draw.
        shared.unproven.append(lambda: watcher.report(kind, what, generator=shared.name, **where))
        shared.look()
        atexit.unregister(shared.look)
        atexit.register(shared.look)


def around_hold(span: spans.Span, wait: Callable[[], None]) -> None:
    """Hold a `span` by calling `wait`. If it is a compile, it has saved the generators by now."""
    saved = [*map(of_torch, torchs_in_use()), PYTHON] if span.kind == "compile" else []
    who_ran, before = note_who_runs(), {shared: shared.look() for shared in saved}
    wait()
    used = [shared for shared in saved if shared.look() != before[shared]]
    span.beside.update(used)
    _mine.in_compile = dict.fromkeys(used, who_ran())


def listen_without_pauses() -> None:
    """For `--watch`, which cannot tell a compile's own draws from another thread's."""

    def restoring(name: str, state: Any) -> None:
        is_shared = name == "cuda" or not is_patched("random_state")
        if _caller().endswith("convert_frame") and is_shared and other_threads():
            generator = torchs_in_use()[-1 if name == "cuda" else 0]
            if as_bytes(state) != as_bytes(generator.get_state()):
                what = f"compiled, which rewound {name} draws: another thread's, unless the compile made them"
                watcher.report("draws-rewound", what)

    for name, module in (("cpu", "torch.random"), ("cuda", "torch.cuda.random")):
        body = f"_watch_restoring({name!r}, new_state)\n..."
        patching.insert(module, "set_rng_state", body, _watch_restoring=restoring)
