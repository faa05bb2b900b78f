"""A graph is kept only if dynamo's guards for it were built from the values that it was traced with.

Torch: dynamo traces, runs the backend, and only then builds its guards, from the values as they are by then.
Fails: another thread calls model.eval() meanwhile. The training graph is stored as the one for eval mode,
    so dropout stays on for good. Any flag, number, function, submodule or container does the same.
Change: take a snapshot of each value as it is traced, and compare it when its guard is built. If one differs,
    and another thread has lived during the compile, trace again.
Assumes: dynamo has a guard for the value. One that it never checks, such as a new hook, is not seen. The
    compiling thread's own changes are known by its calls of nn.Module's methods; any other counts as a race.
"""

import collections
import re
import threading
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import _guards
from torch._dynamo import convert_frame, exc, guards, output_graph
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import common_constant_types
from torch._dynamo.variables import builder, nn_module
from torch._subclasses import meta_utils

from ..editing.edits import Edits
from ..services import retracing

CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
# The globals that dynamo adds for one trace, and takes away again if that fails. Its imports stay.
DYNAMOS_OWN = re.compile(r"G\['__(?!import_)")
# Dynamo itself changes these while it traces jvp(), dual_level() or annotate(), and then puts them back.
DYNAMO_MOVES = r"\b(JVP_NESTING|should_preserve_node_meta)\b|forward_ad\W+_current_level\b"
# The methods by which a backend changes a module, as Inductor's freezing does. With each is an expression,
# to run inside that method, for the name of the attribute that it sets. An empty name means any.
CHANGERS = {"__setattr__": "name", "__delattr__": "name", "_apply": "''", "requires_grad_": "''"}
COMPILING = """\
_outer = _guard.stale_graphs.mine.compile
try:
    _guard.stale_graphs.mine.compile = code, None
    ...
except Exception as _error:
    _guard.stale_graphs.compare_all(_error)
    raise
finally:
    _guard.stale_graphs.mine.compile = _outer"""

# Each is told dynamo's name for a changed value, such as G['SCALE'].
listeners: list[Callable[[str], object]] = []


class _Mine(threading.local):
    compile: tuple[object, "_Trace | None"] = None, None  # the code of the innermost one, and its trace


mine = _Mine()


def apply(edits: Edits) -> None:
    edits.needs(retracing.apply)
    edits.needs(compare_values)
    edits.listen(listeners, trace_again)
    # Some guards hold facts from the trace, such as a tensor's shape. They fail at once if those changed.
    failing = {"self.guard_manager.check(": "... or _guard.stale_graphs.trace_again('a value')"}
    edits.rewrite(guards, "CheckFunctionManager.__init__", failing)


def trace_again(what: str) -> bool:
    """Report `what` has changed, and return whether anything has. With one thread, torch's result stands."""
    attempt = retracing.Attempt.mine()
    if attempt and attempt.is_beside_threads:
        attempt.changed_values.add(what)
    return retracing.has_changed()


def compare_values(edits: Edits) -> None:
    """Only tell the `listeners` of each change. `fxlab check` uses this part alone, to report one."""

    def before_and_after(call: str) -> str:
        return f"_guard.stale_graphs.{call}\ntry: ...\nfinally: _guard.stale_graphs.{call}"

    edits.rewrite(convert_frame, "_compile", COMPILING)
    edits.rewrite(output_graph, "OutputGraph.__init__", "...\n_guard.stale_graphs.begin(self, f_code)")
    # Dynamo reads a container or a tensor at some moment inside each of these.
    edits.rewrite(
        builder, "VariableBuilder.__call__", before_and_after("reading(self.source, value, self.tx)")
    )
    edits.rewrite(meta_utils, "MetaTensorDescriber.describe_tensor", before_and_after("copying(t)"))
    edits.rewrite(_guards, "GuardsSet.add", "_guard.stale_graphs.relying(guard)\n...")
    edits.rewrite(_guards, "Guard.create", before_and_after("comparing(self, builder)"))

    # A lazy module changes its class and its parameters here.
    lazy = "if '_initialize_hook' in vars(mod): _guard.stale_graphs.own_change(mod, '')\n..."
    edits.rewrite(nn_module, "initialize_lazy_module", lazy)
    for method, attribute in CHANGERS.items():
        changing = f"if not _guard.in_dynamo(): _guard.stale_graphs.own_change(self, {attribute})\n..."
        edits.rewrite(torch.nn.modules.module, f"Module.{method}", changing)


class _Trace:
    """The snapshots that one trace has taken, by dynamo's source: the way to a value from the frame."""

    def __init__(self, output: Any) -> None:
        self.context = output.tracing_context
        self.scope = {"L": output.local_scope, "G": output.global_scope}
        self.seen: dict[Any, list[Snapshot]] = collections.defaultdict(list)
        self.values: dict[Any, object] = {}  # so that an attribute is read from the object that was traced
        self.sources: dict[int, Any] = {}  # of those objects, by id
        self.left_out = {DYNAMO_MOVES}  # patterns for the names of sources whose changes are no race

    def add(self, source: Any, value: object) -> None:
        self.values.setdefault(source, value)
        self.sources[id(value)] = source
        self.seen[source].append(take(value))

    def read(self, source: Any, values: dict[Any, object]) -> object:
        try:
            return source.get_value(self.scope, dict(guards._get_closure_vars()), values)
        except Exception:
            return Missing

    def compare(self, source: Any, values: dict[Any, object], kind: str = "") -> None:
        if earlier := self.seen.get(source):
            now = take(self.read(source, values))
            same = COMPARISONS.get(kind, same_contents)
            has_changed = not all(same(snapshot, now) for snapshot in earlier)
            if has_changed and not any(re.search(pattern, source.name) for pattern in self.left_out):
                for listener in listeners:
                    listener(source.name)


def _current() -> _Trace | None:
    trace = mine.compile[1]
    # A backend may run a trace of its own, whose sources have the same names.
    return trace if trace and _guards.TracingContext.try_get() in (None, trace.context) else None


def begin(output: Any, code: object) -> None:
    """Dynamo may start a trace over, and only the last one counts."""
    if code is mine.compile[0]:
        mine.compile = code, _Trace(output)


def reading(source: Any, value: object, tracer: Any) -> None:
    """Dynamo is making a variable of this `value`."""
    if trace := _current():
        trace.add(source, value)
        # For the globals of a function that came from a pickle or from exec(), older releases guard those of
        # the module with the same name. The two differ without any change.
        own = getattr(tracer, "f_globals", {})
        if type(value) is ModuleType and value.__name__ == own.get("__name__") and vars(value) is not own:
            trace.left_out.add(re.escape(source.name))


def copying(tensor: object) -> None:
    """The backend makes fake copies of the real tensors, and so reads their properties a second time."""
    if (trace := _current()) and id(tensor) in trace.sources:
        trace.add(trace.sources[id(tensor)], tensor)


def _subject(guard: Any) -> Any:
    """Later releases put the guard for hasattr() on the object, and name the attribute beside it."""
    attribute = getattr(guard.create_fn, "keywords", {}).get("attr")
    if attribute and guard.create_fn_name() == "HASATTR":
        return AttrSource(guard.originating_source, attribute)
    return guard.originating_source


def relying(guard: Any) -> None:
    """For whatever dynamo has read without making a variable of it, such as whether an attribute exists."""
    if (trace := _current()) and (source := _subject(guard)) not in trace.seen:
        trace.add(source, trace.read(source, trace.values))


def comparing(guard: Any, guard_builder: Any) -> None:
    """The builder's cache holds the very objects that it builds dynamo's guards from."""
    if trace := _current():
        trace.compare(_subject(guard), guard_builder.src_get_value_cache, guard.create_fn_name())


def compare_all(error: Exception) -> None:
    """The `error` may be a change's doing, such as a dict that grew while dynamo went through it."""
    trace = mine.compile[1]
    if trace and not isinstance(error, exc.Unsupported):  # dynamo's verdict on the code, whatever its values
        values: dict[Any, object] = {}
        for source in list(trace.seen):
            if not DYNAMOS_OWN.search(source.name):
                trace.compare(source, values)


def own_change(module: object, attribute: str) -> None:
    """This thread is changing an `attribute` of a `module`, or any of them if that is ""."""
    trace = mine.compile[1]  # not _current(), since the change also counts inside a backend's own trace
    if trace and id(module) in trace.sources:
        ending = rf"(\._\w+)?(\.|\['){re.escape(attribute)}" if attribute else ""  # as in ._buffers['mean']
        trace.left_out.add(rf"{re.escape(trace.sources[id(module)].name)}{ending}(?!\w)")


# What a value looked like at one moment, and whether a later look shows a change that matters.


class Missing:
    """Stands for an attribute or an item that is not there."""


class Snapshot(NamedTuple):
    value: Any
    kind: type
    items: list[Any]  # a dict's keys, or another container's items
    properties: object  # of a tensor or a function


def take(value: Any) -> Snapshot:
    """Return a snapshot of `value`, without running any code of the user's."""
    kind, items = type(value), []
    properties: object = None
    if issubclass(kind, CONTAINERS):
        base: Any = next(base for base in (collections.OrderedDict, *CONTAINERS) if issubclass(kind, base))
        items = list(base.__iter__(value))
        if kind is dict and "__builtins__" in value:  # globals, to which dynamo adds names of its own
            items = [key for key in items if not (type(key) is str and key.startswith(("__", "_dynamo")))]
    elif issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            properties = value.dtype, value.device, value.requires_grad, torch._C._dispatch_keys(value)
    elif kind is FunctionType:
        properties = value.__code__
    return Snapshot(value, kind, items, properties)


def same_presence(old: Snapshot, new: Snapshot) -> bool:
    return (old.value is Missing) == (new.value is Missing)


def same_type(old: Snapshot, new: Snapshot) -> bool:
    return old.kind is new.kind


def same_length(old: Snapshot, new: Snapshot) -> bool:
    return old.kind is new.kind and len(old.items) == len(new.items)


def same_object(old: Snapshot, new: Snapshot) -> bool:
    return old.value is new.value


def same_value(old: Snapshot, new: Snapshot) -> bool:
    """For a guard that compares with ==. A container is compared by the items that the snapshots kept."""
    return same_contents(old, new) and bool(old.items or _equal(old.value, new.value))


def same_contents(old: Snapshot, new: Snapshot) -> bool:
    """Other objects count only by their type, since a property may build a new one at each read."""
    if not same_length(old, new) or old.properties != new.properties:
        return False
    if old.kind in common_constant_types:
        return _equal(old.value, new.value)
    pairs = zip(old.items, new.items, strict=True)
    return all(first is second or same_contents(take(first), take(second)) for first, second in pairs)


def _equal(old: Any, new: Any) -> bool:
    return old is new or bool(old == new) or (old != old and new != new)  # NaN differs from itself


# What each kind of dynamo's guards depends on. Any other kind is taken to depend on a value's contents.
# A guard that brings its facts from the trace, such as that a key is absent, only needs the type here: if
# the facts have changed, it fails when dynamo first tries it.
KINDS = {
    same_type: "TYPE_MATCH NOT_PRESENT_IN_GENERIC_DICT DUPLICATE_INPUT "
    "DICT_CONTAINS DICT_NOT_CONTAINS SET_CONTAINS SET_NOT_CONTAINS",
    same_length: "SEQUENCE_LENGTH",
    same_object: "ID_MATCH CLASS_MATCH MODULE_MATCH BUILTIN_MATCH FUNCTION_MATCH NN_MODULE",
    same_value: "EQUALS_MATCH CONSTANT_MATCH CONSTANT_SUBCLASS_MATCH",
    same_presence: "HASATTR EMPTY_NN_MODULE_HOOKS_DICT",
}
COMPARISONS = {kind: compare for compare, kinds in KINDS.items() for kind in kinds.split()}
