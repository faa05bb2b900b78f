"""An export's stand-ins for min, max, math.pow and the model's weights do not reach other threads.

Torch: an export replaces those three functions for the whole process, and puts fake tensors into the user's
    own model. At its end it writes back the model's lists and dicts, and every switch of cuDNN and oneDNN.
Fails: another thread's min(best, nan) gives NaN. A request to the model, or its state_dict(), gets a
    FakeTensor. A change to one of those lists, or to cudnn.deterministic, is undone.
Change: the three functions act as Python's own on other threads. A thread that uses the model waits for the
    export, and raises if it cannot. Only the switches that the export turned are written back.
Assumes: other threads reach the model's weights through the methods in USES, and its lists and dicts by
    reading an attribute during the export: not through its __dict__, or a reference that they took earlier.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._export import non_strict_utils
from torch.export import _trace
from torch.nn.modules import module as nn_module

from . import export_containers
from .edits import Edits
from .rewriting import BODY, rewrite
from .turn_lock import TurnLock

USES = (
    "_wrapped_call_impl",
    "__setattr__",
    "__getstate__",
    "_named_members",
    "_apply",
    "_save_to_state_dict",
    "_load_from_state_dict",
)
# Python switches threads only at a call, and none lies between the end of this loop and a read of a weight.
WAITING = "while {} and _guard_waited_for_export(self{}): pass\n..."
SWITCHES = ("mkldnn", "nnpack", "cudnn")


_exports: dict[int, set[int]] = {}  # by thread that is exporting, the ids of its model's modules


def apply(edits: Edits) -> None:
    strict = {BODY: "with _guard_exporting(mod): ..."}
    rewrite(edits, _trace, "_strict_export", strict, _guard_exporting=_exporting)
    non_strict = {BODY: "with _guard_exporting(mod), _guard_containers_watched(mod): ..."}
    watched = functools.partial(export_containers.watched, wait=_wait_for_export)
    rewrite(edits, _trace, "_non_strict_export", non_strict, _guard_containers_watched=watched)
    compiling = {BODY: "with _guard_containers_unwatched(): ..."}
    unwatched = {"_guard_containers_unwatched": export_containers.unwatched}
    rewrite(edits, convert_frame, "ConvertFrameAssert.__call__", compiling, **unwatched)

    hooks = {"_guard_in_dynamo": torch.compiler.is_dynamo_compiling, "_guard_is_exporting": _is_exporting}
    elsewhere = "not _guard_in_dynamo() and not _guard_is_exporting()"
    pythons_own = {BODY: f"if {elsewhere}: return real_callable(*args, **kwargs)\n..."}
    rewrite(edits, non_strict_utils, "_tensor_min_max", pythons_own, **hooks)
    power = f"math.pow = lambda x, y: original_pow(x, y) if {elsewhere} else x ** y"
    rewrite(edits, non_strict_utils, "_override_builtin_ops", {"math.pow = lambda x, y: x ** y": power})
    switching = {BODY: "with _guard_backends_off(): yield"}
    rewrite(edits, _trace, "_ignore_backend_decomps", switching, _guard_backends_off=_backends_off)

    hooks |= {"_guard_exports": _exports, "_guard_waited_for_export": _waited_for_export}
    # Dynamo traces these, and must not come to depend on whether an export is under way.
    unseen = {BODY: WAITING.format("not _guard_in_dynamo() and _guard_exports", "")}
    for name in USES:
        rewrite(edits, nn_module, f"Module.{name}", unseen, **hooks)
    rewrite(edits, nn_module, "Module.__getattr__", {BODY: WAITING.format("_guard_exports", ", name")})


@contextlib.contextmanager
def _exporting(model: Any) -> Iterator[None]:
    me = threading.get_ident()
    outer = _exports.get(me, set())
    _exports[me] = outer | set(map(id, model.modules()))
    try:
        yield
    finally:
        _exports[me] = outer
        if not outer:
            del _exports[me]


def _is_exporting() -> bool:
    return threading.get_ident() in _exports


def _is_lent(module: Any) -> bool:
    me = threading.get_ident()
    return any(id(module) in modules for thread, modules in _exports.copy().items() if thread != me)


def _turn() -> contextlib.AbstractContextManager[None]:
    lock = convert_frame.compile_lock
    return lock.tracing() if isinstance(lock, TurnLock) else contextlib.nullcontext()


def _wait_for_export(module: Any) -> None:
    """A list holds no fake weights, so its reader goes on if this wait gives up."""
    if _is_lent(module):
        with _turn():
            pass


def _waited_for_export(module: Any, attribute: str | None = None) -> bool:
    """Wait if another thread is exporting the `module`, unless the `attribute` is only a submodule."""
    if not _is_lent(module) or attribute in vars(module).get("_modules", ()):
        return False
    with _turn():
        if _is_lent(module):
            raise RuntimeError(
                f"fxlab.guard: another thread is exporting this {type(module).__name__}, whose weights are "
                "fake tensors meanwhile, and this thread cannot wait for it. Export a copy of the model."
            )
    return True


@contextlib.contextmanager
def _backends_off() -> Iterator[None]:
    before = {name: getattr(torch._C, f"_get_{name}_enabled")() for name in SWITCHES}
    for name in SWITCHES:
        getattr(torch._C, f"_set_{name}_enabled")(False)
    try:
        yield
    finally:
        for name, enabled in before.items():
            getattr(torch._C, f"_set_{name}_enabled")(enabled)
