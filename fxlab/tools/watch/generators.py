"""One rule for the random generators that threads share: torch's, Python's and NumPy's.

Seeding, fork_rng, checkpointing and compiles all end in a write to a generator's state. A thread that has
just saved or written that state is paused. Any change meanwhile, or a second write, is another thread's.
Where the guard keeps two threads apart, the paused one sees no change.
"""

from __future__ import annotations

import functools
import pickle
import random
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._prims import rng_prims

from ...guard.editing.templates import BODY
from ...guard.services.draws import as_bytes
from ...results.stacks import cpu_seconds
from . import patching
from .call_sites import own_line
from .compile_holds import POLL_SECONDS, Holds
from .installed_guard import installed_guard, is_patched
from .spans import Span
from .threads import about_other, other_threads
from .watcher import Watcher

# The longest pause, and the most that one line of the job is paused in all, in seconds.
PAUSES = {"seeded": (3, 9), "saved": (1, 4), "restored": (1, 4)}
# After only a draw or two, other threads may draw just as much during a checkpoint's recompute, which then
# comes out right by chance. So the pause after a save lets this many states go by.
STATES_TO_SEE = 20
NAMES = {"cpu": "torch's", "cuda": "CUDA's", "gpus": "every GPU's", "python": "Python's", "numpy": "NumPy's"}
CPU_CALLS = {
    "get_rng_state": "saved",
    "_manual_seed_impl": "seeded",
    "seed": "seeded",
    "set_rng_state": "restored",
}
CUDA_CALLS = (
    ("cuda", "saved", "get_rng_state"),
    ("cuda", "seeded", "manual_seed"),
    ("gpus", "seeded", "manual_seed_all"),
    ("cuda", "restored", "set_rng_state"),
)
NUMPY_CALLS = {"get_state": "saved", "seed": "seeded", "set_state": "restored"}
WRAPPERS = ("contextlib.", "torch._compile.", "torch._dynamo.eval_frame.")  # dynamo wraps torch.manual_seed
GO_BETWEENS = (f"{__package__}.", "torch.random.", "torch.cuda.random.", "random.", *WRAPPERS)
COMPILERS = ("torch._dynamo", "torch._inductor", "torch._functorch")


def in_use(name: str) -> Any:
    """The generator of torch's that this thread draws from, or None. The guard may have given it its own."""
    if name == "cpu":
        draws = sys.modules.get(f"{installed_guard().get('package')}.services.draws")
        # Release 0.4.0 of the guard keeps this function in torch.random.
        return (
            draws.current
            if draws
            else vars(torch.random).get("_guard_generator", lambda: torch.default_generator)
        )()
    # This has not run on a GPU.
    return torch.cuda.default_generators[torch.cuda.current_device()] if torch.cuda.is_initialized() else None


def state_of(generator: Any) -> bytes | None:
    return generator and as_bytes(generator.get_state())


def _state_seen(name: str) -> object:
    """The state of the generator `name`, as this thread would find it."""
    if name == "python":
        return super(random.Random, random._inst).getstate()
    if name == "numpy":
        return pickle.dumps(sys.modules["numpy.random"].mtrand._rand.get_state(legacy=False))
    if name == "gpus":
        return tuple(map(state_of, torch.cuda.default_generators)) or None
    # The guard may move this thread to a copy at any moment, and then change the generator that it left.
    state = state_of(generator := in_use(name))
    return state if in_use(name) is generator else _state_seen(name)


def _caller() -> str:
    """The module that asked for the save or the write."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return next((name for name in modules if not f"{name}.".startswith(GO_BETWEENS)), "")


def _caller_names(function: str) -> bool:
    """Whether the code that called the hooked function mentions it."""
    return function in sys._getframe(2).f_code.co_names


def _note_who_runs() -> Callable[[], dict[str, Any]]:
    """Return a function that names the other thread that has run since now, if only one has.

    A draw leaves no sign of who made it, so with more than one we name none.
    """
    before = {thread: cpu_seconds(thread) for thread in other_threads()}

    def only_one() -> dict[str, Any]:
        ran = [t for t in {*before, *other_threads()} if before.get(t, -1) != cpu_seconds(t)]
        return about_other(ran[0]) if len(ran) == 1 else {"other": None}

    return only_one


class _Mine(threading.local):
    def __init__(self) -> None:
        # By generator, the other thread that used it: since this one saved it, and during its last compile.
        self.since_save: dict[tuple[str, str], dict[str, Any]] = {}
        self.in_compile: dict[str, dict[str, Any]] = {}
        self.dynamo_is_returning = False


class Generators:
    def __init__(self, watcher: Watcher, holds: Holds | None) -> None:
        self.watcher, self.mine = watcher, _Mine()
        self._paused_for: dict[object, float] = defaultdict(float)
        self._visitors: dict[object, list[threading.Thread]] = {}  # by generator, during a pause
        if holds:
            holds.around = self._around_hold
            self._listen()
        else:
            for name, module in (("cpu", "torch.random"), ("cuda", "torch.cuda.random")):
                restoring = {BODY: f"_watch_restoring({name!r}, new_state)\n..."}
                patching.insert(module, "set_rng_state", restoring, _watch_restoring=self._unforced_restore)

    def _listen(self) -> None:
        def call(name: str, verb: str, original: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.heard(name, verb)
            return result

        def wrap_calls(name: str, verbs: dict[str, str], module: Any) -> None:
            for function in verbs.keys() & vars(module):
                patching.wrap(module, function, functools.partial(call, name, verbs[function]))

        # These are wrapped, so that a pause is outside the lock which a guard puts into them later.
        patching.hidden(call)
        wrap_calls("cpu", CPU_CALLS, torch)
        wrap_calls("cpu", CPU_CALLS, torch.random)
        wrap_numpy = functools.partial(wrap_calls, "numpy", NUMPY_CALLS)
        patching.attach("numpy.random", lambda edits: edits.once_imported("numpy.random", wrap_numpy))
        for name, verb, function in CUDA_CALLS:
            after = {BODY: f"try: ...\nfinally: _watch_heard({name!r}, {verb!r})"}
            patching.insert("torch.cuda.random", function, after, _watch_heard=self.heard)
        # Dynamo's C++ saves Python's generator too, on behalf of a frame whose code has no such call.
        saved = "if self is _inst and _watch_asks('getstate'): _watch_heard('python', 'saved')"
        saving = {BODY: f"try: ...\nfinally:\n {saved}"}
        patching.insert(
            "random", "Random.getstate", saving, _watch_asks=_caller_names, _watch_heard=self.heard
        )
        for verb, function in (("seeded", "Random.seed"), ("restored", "Random.setstate")):
            # The guard may drop a call of Python's setter, so these are heard only if they run to their end.
            after = {BODY: f"...\nif self is _inst: _watch_heard('python', {verb!r})"}
            patching.insert("random", function, after, _watch_heard=self.heard)
        if torch.__version__ >= "2.12":  # dynamo's C++ restores Python's generator as soon as this returns
            returning = {BODY: "try: ...\nfinally: _watch_mine.dynamo_is_returning = True"}
            callback = "torch._dynamo.convert_frame", "CatchErrorsWrapper.__call__"
            patching.insert(*callback, returning, _watch_mine=self.mine)

        def replay(kernel: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
            """A compiled checkpoint on a GPU swaps a state in for one operator. No GPU has run this."""

            def once_swapped(*args: Any, **kwargs: Any) -> Any:
                self.heard("cuda", "restored")
                return operator(*args, **kwargs)

            return kernel(once_swapped, *args, **kwargs)

        kernels = rng_prims.graphsafe_run_with_rng_state.py_kernels
        for key in (DispatchKey.CUDA, DispatchKey.BackendSelect):
            kernels[key] = functools.partial(replay, kernels[key])

    def heard(self, name: str, verb: str) -> None:
        """This thread has just saved, seeded or restored the generator `name`."""
        caller = _caller()
        by_dynamo = caller.endswith("convert_frame")
        if (name, verb) == ("python", "restored") and self.mine.dynamo_is_returning:
            by_dynamo, self.mine.dynamo_is_returning = True, False
        is_private = name == "cpu" and in_use(name) is not torch.default_generator
        if by_dynamo and verb == "restored" and not is_private and name in self.mine.in_compile:
            what = f"compiled, which rewound another thread's draws from {NAMES[name]} generator"
            self.watcher.report("draws-rewound", what, **self.mine.in_compile.pop(name))
        by_the_guard = caller.endswith(".random_state")
        if by_dynamo or by_the_guard or caller.startswith(COMPILERS) or self.watcher.spans.mine():
            return
        self.watcher.counts.update(generator_writes=verb != "saved" and bool(other_threads()))
        if is_private or _state_seen(name) is None:
            return
        if name == "cpu" and torch._C._current_graph_task_id() != -1 and is_patched("shared_generator"):
            return  # in a backward pass, where the guard replays or raises
        if caller == "torch.utils.checkpoint":
            # It restores the state whether or not its block draws, so checkpoints.py judges the harm.
            if verb == "saved":
                self._pause(name, verb)
        elif verb == "saved":
            self.mine.since_save[name, "restored"] = self._pause(name, verb)
        elif other := self.mine.since_save.pop((name, verb), None) or self._pause(name, verb):
            kind = "seed-clash" if verb == "seeded" else "draws-rewound"
            kind = "checkpoint-mismatch" if caller == "torch._prims.rng_prims" else kind
            what = f"{verb} {NAMES[name]} random generator while another thread was using it"
            self.watcher.report(kind, what, generator=name.replace("gpus", "cuda"), **other)

    def _pause(self, name: str, verb: str) -> dict[str, Any]:
        """Sleep, and return the other thread that used the generator meanwhile, if one did."""
        who_ran, visitors = _note_who_runs(), list[threading.Thread]()
        states = {_state_seen(name)}
        if (name, verb) == ("cpu", "seeded"):  # another thread may have drawn already
            states.add(state_of(torch.Generator().manual_seed(torch.initial_seed())))
        if len(states) > 1:
            return {"other": None}
        generator = in_use(name) if name == "cuda" else name
        if (theirs := self._visitors.setdefault(generator, visitors)) is not visitors:
            if verb != "saved":
                theirs.append(threading.current_thread())
            return {}
        try:
            place, (longest, in_all) = (own_line(), name, verb), PAUSES[verb]
            start, enough = time.monotonic(), STATES_TO_SEE if verb == "saved" else 2
            end = start + min(longest, in_all - self._paused_for[place])
            while time.monotonic() < end and len(states) < enough and not visitors:
                if not other_threads(working=True):
                    break
                time.sleep(POLL_SECONDS)
                states.add(_state_seen(name))
            self._paused_for[place] += time.monotonic() - start
        finally:
            del self._visitors[generator]
        if visitors:
            return about_other(visitors[0])
        return who_ran() if len(states) > 1 else {}

    def _around_hold(self, span: Span, wait: Callable[[], None]) -> None:
        """A compile has saved the generators, and is about to be paused."""
        names = ("cpu", "cuda", "python") if span.what.startswith("compile") else ()
        who_ran = _note_who_runs()
        before = {name: _state_seen(name) for name in names}
        wait()
        used = [name for name in names if _state_seen(name) != before[name]]
        span.beside.update(used)
        self.mine.in_compile = dict.fromkeys(used, who_ran())

    def _unforced_restore(self, name: str, state: Any) -> None:
        """With no pause, a compile's own draws cannot be told from another thread's."""
        is_shared = name == "cuda" or in_use(name) is torch.default_generator
        is_by_compile = _caller().endswith("convert_frame") and is_shared and other_threads()
        if is_by_compile and as_bytes(state) != _state_seen(name):
            what = f"compiled, which rewound {name} draws: another thread's, unless the compile made them"
            self.watcher.report("draws-rewound", what)
