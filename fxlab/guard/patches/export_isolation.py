"""An export's stand-ins for min, max, math.pow and the model's weights do not reach other threads.

Torch: an export replaces those three functions for the whole process, and puts fake tensors into the user's
    own model. At its end it writes back the model's lists and dicts, and every switch of cuDNN and oneDNN.
Fails: another thread's min(best, nan) gives NaN. A request to the model, or its state_dict(), gets a
    FakeTensor. A change to one of those lists, or to cudnn.deterministic, is undone.
Change: the three functions act as Python's own on other threads. A thread that uses the model waits for the
    export, unless the export gave it that work, and raises if it cannot. Only the three switches that
    the export turns off are written back; those are still off for every thread meanwhile.
Assumes: other threads reach the model's weights through the methods in USES, and its lists and dicts by
    reading an attribute during the export: not through its __dict__, or a reference that they took earlier.
    A thread waits only for the weights while the export compiles the branches of a cond, or if the program
    had one thread when the export began. The take_turns patch gives each export its turn, so install()
    applies this patch only together with that one.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._export import non_strict_utils
from torch.export import _trace
from torch.nn.modules import module as nn_module

from ..editing.edits import Edits
from ..editing.templates import IS_LOADED, inside
from ..services import hand_overs, threads
from ..services.scopes import Scope, new_list
from ..services.turns import Turn

USES = (
    "_wrapped_call_impl",
    "__setattr__",
    "__getstate__",
    "_apply",
    "_save_to_state_dict",
    "_load_from_state_dict",
)
# This loop goes just before each read of a weight, so that no export can begin in between. in_dynamo() is
# true while dynamo traces these methods, whose graphs must not depend on whether an export is under way.
WAITING = (
    f"while {IS_LOADED} and not _guard.in_dynamo() "
    "and _guard.export_isolation.exports and _guard.export_isolation.wait({}): pass\n"
)
# A loop over parameters() may be halfway when an export begins, so it looks again before each weight.
STEPS = {
    "members = get_members_fn(module)": "...\n{}",
    "if v is None or v in memo:": "if v is None or v in memo:\n {} continue",
    "yield (name, v)": "...\n{}",
}
SWITCHES = ("mkldnn", "nnpack", "cudnn")

exports = new_list()


def apply(edits: Edits) -> None:
    edits.needs(hand_overs.apply)
    exporting = inside("export_isolation.Export(mod, copies_containers={})", "_export_scope")
    edits.rewrite(_trace, "_strict_export", exporting.format(False))
    edits.rewrite(_trace, "_non_strict_export", exporting.format(True))
    compiling = inside("export_isolation.WithoutProperties()", "_plain_classes")
    edits.rewrite(convert_frame, "ConvertFrameAssert.__call__", compiling)

    elsewhere = "not _guard.in_dynamo() and not _guard.export_isolation.Export.mine()"
    pythons_own = f"if {elsewhere}: return real_callable(*args, **kwargs)\n..."
    edits.rewrite(non_strict_utils, "_tensor_min_max", pythons_own)
    power = f"math.pow = lambda x, y: original_pow(x, y) if {elsewhere} else x ** y"
    edits.rewrite(non_strict_utils, "_override_builtin_ops", {"math.pow = lambda x, y: x ** y": power})
    switching = (
        "if _guard.threads.has_others():\n with _guard.export_isolation.backends_off(): yield\nelse: ..."
    )
    edits.rewrite(_trace, "_ignore_backend_decomps", switching)

    for name in USES:
        edits.rewrite(nn_module, f"Module.{name}", WAITING.format("self") + "...")
    edits.rewrite(nn_module, "Module.__getattr__", WAITING.format("self, name") + "...")
    for step, code in STEPS.items():
        edits.rewrite(nn_module, "Module._named_members", {step: code.format(WAITING.format("module"))})
    unlisted = (
        "... if _guard.in_dynamo() or not _guard.export_isolation.exports "
        "else _guard.export_isolation.without_properties(self.__class__, ...)"
    )
    edits.rewrite(nn_module, "Module.__dir__", {"dir(self.__class__)": unlisted})


class Export(Scope):
    """An export of a `model`.

    If it `copies_containers`, it ends by giving the model copies of its lists and dicts as it found them,
    which would undo another thread's change. Python finds a plain attribute without calling any method, so
    meanwhile the model's classes get a property for each, which makes a reader wait.
    """

    under_way = exports

    def __init__(self, model: Any, copies_containers: bool) -> None:
        # The model may well have an attribute of its own that is called `modules`.
        modules = [module for _, module in torch.nn.Module.named_modules(model)]
        self.module_ids = set(map(id, modules))
        self.containers: set[tuple[type, str]] = set()
        if copies_containers and threads.has_others():
            torchs_own = vars(torch.nn.Module())
            for module in modules:
                for name, value in vars(module).copy().items():
                    if (
                        isinstance(value, (list, dict))
                        and name not in torchs_own
                        and not hasattr(type(module), name)
                    ):
                        self.containers.add((type(module), name))

    def begin(self) -> None:
        super().begin()
        # A thread that is given work by this one, by starting it or through a pool or a queue, finds this
        # export in its context. None leaves it out, for work that other threads hand over.
        hand_overs.listeners[self] = lambda work: self.is_my_work() or None
        self.add_properties()

    def end(self) -> None:
        self.remove_properties()
        hand_overs.stop_listening(self)
        super().end()

    def is_my_work(self) -> bool:
        """Whether this thread is exporting, or has been handed work by the code that is being exported."""
        return self.is_mine() or self in hand_overs.mine.context

    def add_properties(self) -> None:
        for cls, name in self.containers:
            setattr(cls, name, _WaitingProperty(cls, name))

    def remove_properties(self) -> None:
        for cls, name in self.containers:
            if name in vars(cls):
                delattr(cls, name)


class WithoutProperties(Scope):
    """An export compiles the branches of a cond, and dynamo cannot trace the properties."""

    under_way = new_list()

    def begin(self) -> None:
        super().begin()
        if export := Export.mine():
            export.remove_properties()

    def end(self) -> None:
        super().end()
        if (export := Export.mine()) and not WithoutProperties.mine():  # one compile can start another
            export.add_properties()


class _WaitingProperty:
    """Stands on a class for a list or a dict that its instances have, and is otherwise not to be seen."""

    def __init__(self, owner: type, name: str) -> None:
        self.owner = owner
        self.name = name

    def __get__(self, module: Any, cls: type) -> Any:
        if _is_exported_elsewhere(module):
            Turn().wait()  # a list holds no fake weights, so its reader goes on if this wait gives up
        if module is not None and self.name in vars(module):
            return vars(module)[self.name]
        further: Any = super(self.owner, cls if module is None else module)  # such as a subclass's mixin
        return getattr(further, self.name)

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)[self.name] = value

    def __delete__(self, module: Any) -> None:
        if self.name not in vars(module):
            raise AttributeError(self.name)
        del vars(module)[self.name]


def without_properties(cls: type, names: list[str]) -> list[str]:
    """Return those of the `names` that dir(cls) lists on plain torch. hasattr() looks past our properties."""
    ours = [name for name in names if type(inspect.getattr_static(cls, name, None)) is _WaitingProperty]
    return [name for name in names if name not in ours or hasattr(cls, name)]


def _is_exported_elsewhere(module: Any) -> bool:
    return any(id(module) in export.module_ids and not export.is_my_work() for export in exports.copy())


def wait(module: Any, attribute: str | None = None) -> bool:
    """Wait if another thread is exporting the `module`, unless the `attribute` is only a submodule.

    The take_turns patch gives each export a turn, so a thread waits by queueing behind it. Returns whether
    it has waited, since another export may have begun meanwhile.
    """
    if not _is_exported_elsewhere(module) or attribute in vars(module).get("_modules", ()):
        return False
    # This asks again once this thread's turn has come, or once its wait has given up.
    if Turn().run(_is_exported_elsewhere, module):
        raise RuntimeError(
            f"fxlab.guard: another thread is exporting this {type(module).__name__}, whose weights are "
            "fake tensors meanwhile, and this thread cannot wait for it. Export a copy of the model."
        )
    return True


@contextlib.contextmanager
def backends_off() -> Iterator[None]:
    before = {name: getattr(torch._C, f"_get_{name}_enabled")() for name in SWITCHES}
    try:
        _set_switches(dict.fromkeys(SWITCHES, False))
        yield
        _set_switches(before)
    except BaseException:  # which includes a Ctrl-C in the line above
        _set_switches(before)
        raise


def _set_switches(values: dict[str, bool]) -> None:
    for name, enabled in values.items():
        getattr(torch._C, f"_set_{name}_enabled")(enabled)
