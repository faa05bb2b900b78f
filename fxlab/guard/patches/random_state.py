"""A compile no longer rewinds the random generators past another thread's draws.

Torch: a compile saves each generator's state and writes it back at the end, to hide its own draws.
Fails: another thread draws in between, and after the compile draws the same numbers again.
Change: once other threads exist, a compile draws from a private copy of torch's CPU generator, and never
    writes the shared one. In the steps that DRAWERS lists, it draws from a copy of Python's too. With
    no other thread, a compile does as plain torch does, and so it always does with a GPU's generator.
Assumes: beside other threads, a compile draws from Python's generator only in those steps.
"""

import copyreg
import functools
import random
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch._dynamo import convert_frame, utils
from torch._dynamo.variables import misc, user_defined
from torch._functorch import aot_autograd

from ..editing.edits import Edits
from ..editing.templates import inside
from ..services import compiles, draws, threads
from ..services.scopes import Scope, new_list

# Where a compile may run the user's code.
DRAWERS = {
    "torch._dynamo.variables.nn_module": "initialize_lazy_module",
    "torch._dynamo.variables.functions": "invoke_and_store_as_constant",
    "torch._dynamo.symbolic_convert": "InstructionTranslatorBase.IMPORT_NAME",
    "torch._dynamo.utils": "run_node",
    "torch._dynamo.output_graph": "OutputGraph._call_user_compiler",
}
PYTHONS: Any = vars(random)["_inst"]  # the generator behind the `random` module's functions
# The rest of those functions get their numbers from the first two, by way of that object.
SOURCES = ("random", "getrandbits")
FUNCTIONS = (*SOURCES, "seed", "getstate", "setstate", "gauss")


def apply(edits: Edits) -> None:
    edits.needs(compiles.apply)
    edits.needs(draws.apply)
    preserving = convert_frame, "preserve_global_state.<locals>._fn"
    on_a_copy = inside("random_state.TorchCopy()", "_torch_copy")
    edits.rewrite(*preserving, on_a_copy)
    edits.rewrite(utils, "preserve_rng_state", on_a_copy)

    if "setstate" in convert_frame.preserve_global_state(int).__code__.co_names:
        restoring = {"random.setstate(": "None if _python_copy.generator else ..."}
        edits.rewrite(*preserving, restoring, inside("random_state.PythonCopy()", "_python_copy"))
    else:
        _intercept_cpp_restore(edits)
    for module, function in DRAWERS.items():
        edits.rewrite(module, function, inside("random_state.Redirecting()", "_redirecting"))
    # Such a step may start another compile, in which dynamo must see the real functions again.
    edits.listen(compiles.around_compile, functools.partial(Redirecting, is_on=False))
    # Cloudpickle knows a module by its exact class, so it needs telling how to send this one.
    edits.on_undo(lambda: copyreg.dispatch_table.pop(_RandomModule, None))
    copyreg.dispatch_table[_RandomModule] = lambda _: (__import__, ("random",))
    # Dynamo itself calls one of `random`'s functions for an example value, and reads its state.
    edits.rewrite(
        user_defined, "call_random_fn", {"fn(": "_guard.random_state.on_the_copy(fn)(*args, **kwargs)"}
    )
    edits.rewrite(misc, "RandomVariable.__init__", {"rand.getstate": "_guard.random_state.on_the_copy(...)"})

    for_all = "patch('torch.cuda.set_rng_state', lambda *args: None)"
    for_one = "patch('torch.cuda.set_rng_state', _guard.random_state.muted(torch.cuda.set_rng_state))"
    edits.rewrite(aot_autograd, "create_aot_state", {for_all: for_one})


def muted(setter: Callable[..., None]) -> Callable[..., None]:
    """AOTAutograd turns this `setter` off for a while. Other threads need it, to replay dropout."""
    me = threading.get_ident()
    return lambda *args, **kwargs: None if threading.get_ident() == me else setter(*args, **kwargs)


class TorchCopy(compiles.Compile):
    """In this scope the thread draws from a copy of its CPU generator, once the kernels are registered."""

    def __init__(self) -> None:
        super().__init__()
        self.outer = draws.mine.copy

    def begin(self) -> None:
        super().begin()
        if self.outer is None:
            draws.mine.copy = draws.current().clone_state()
            if self.is_beside_threads:
                draws.register_kernels()

    def end(self) -> None:
        draws.mine.copy = self.outer
        super().end()

    def meet_a_thread(self) -> None:
        """The compile has had the shared generator to itself so far. Undo its draws, and leave it."""
        if self.is_mine() and not draws.kernels:
            draws.SHARED.set_state(draws.mine.copy.get_state())
            draws.register_kernels()


class PythonCopy(compiles.Compile):
    """A scope that torch would end by restoring Python's generator. Beside threads it has a copy instead."""

    generator: random.Random | None = None

    def begin(self) -> None:
        outer = PythonCopy.mine()
        super().begin()
        if outer:
            self.generator = outer.generator
        elif self.is_beside_threads:
            self.generator = random.Random()
            self.generator.setstate(PYTHONS.getstate())


def _python_copy() -> random.Random | None:
    scope = PythonCopy.mine()
    return scope.generator if scope else None


def on_the_copy(method: Any) -> Any:
    copy = _python_copy() if getattr(method, "__self__", None) is PYTHONS else None
    return getattr(copy, method.__name__) if copy else method


class Redirecting(Scope):
    """In this step of a compile, the thread's calls of the `random` module's functions go to its copy.

    Putting another state in the shared generator would not do: what others drew from it would come again.
    """

    under_way = new_list()

    def __init__(self, is_on: bool = True) -> None:
        self.copy = _python_copy() if is_on else None
        self.changes_anything = bool(self.copy or Redirecting.mine())
        self.module_count = len(sys.modules)

    def begin(self) -> None:
        if self.changes_anything:
            super().begin()
            _switch()

    def end(self) -> None:
        super().end()
        if self.changes_anything:
            _switch()
        if self.copy and len(sys.modules) != self.module_count:
            _take_stand_ins_back()


def _take_stand_ins_back() -> None:
    """A new module's `from random import random` has kept a stand-in, which dynamo would not recognise."""
    for module in sys.modules.copy().values():
        for name, value in vars(module).copy().items() if type(module) is ModuleType else ():
            if type(value) is _StandIn:
                setattr(module, name, vars(random)[value.args[0]])


def _switch() -> None:
    """Have the stand-ins in place exactly while the innermost scope has a copy."""
    if (step := Redirecting.mine()) and step.copy:
        random.__class__ = _RandomModule
        vars(PYTHONS).update({name: _StandIn(_call, name) for name in SOURCES})
        return
    random.__class__ = ModuleType
    for name in SOURCES:
        vars(PYTHONS).pop(name, None)


class _StandIn(functools.partial):
    """One of the `random` module's functions, which uses the copy if it is called during such a step."""


class _RandomModule(ModuleType):
    """The class of the `random` module meanwhile. Other threads and dynamo's guards see no change."""

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if name in FUNCTIONS and getattr(found, "__self__", None) is PYTHONS and Redirecting.mine():
            return _StandIn(_call, name)  # not the copy's own method, which the caller might keep
        return found


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    step = Redirecting.mine()
    return getattr(random.Random, name)((step and step.copy) or PYTHONS, *args, **kwargs)


class _Mine(threading.local):
    def __init__(self) -> None:
        self.last_saved: object = None  # what Python's getstate() returned
        self.not_to_restore: dict[int, object] = {}  # by id


_mine = _Mine()


def _intercept_cpp_restore(edits: Edits) -> None:
    """From 2.12 dynamo's C++ calls getstate() just before it calls into Python, and setstate() just after."""
    state = "(self.VERSION, super().getstate(), self.gauss_next)"
    edits.rewrite(
        random, "Random.getstate", {f"return {state}": f"return _guard.random_state.saving({state})"}
    )
    dropping = "if self is _inst and _guard.random_state.is_unwanted(state): return\n..."
    edits.rewrite(random, "Random.setstate", dropping)
    edits.listen(compiles.on_frame, _drop_the_coming_restore)
    edits.listen(compiles.around_compile, PythonCopy)


def saving(state: object) -> object:
    _mine.last_saved = state
    return state


def _drop_the_coming_restore(frame: object) -> None:
    if _python_copy() or (threads.has_others() and not PythonCopy.mine()):
        _mine.not_to_restore[id(_mine.last_saved)] = _mine.last_saved


def is_unwanted(state: object) -> bool:
    return _mine.not_to_restore.pop(id(state), None) is not None
