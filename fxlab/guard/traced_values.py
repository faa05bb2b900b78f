"""Note each value as dynamo traces with it, and compare it when dynamo builds its guards from it.

A change is only reported, to each of the `listeners`, on the thread that compiles.
"""

import collections
import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch import _guards
from torch._dynamo import convert_frame, exc, guards, output_graph
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import builder, nn_module
from torch._subclasses import meta_utils

from . import snapshots
from .edits import Edits
from .rewriting import BODY, rewrite

# The globals that dynamo adds for one trace, and takes away again if that fails.
DYNAMOS_OWN = re.compile(r"G\['__(?!import_)")

listeners: list[Callable[[str], None]] = []  # each is told dynamo's name for the value, such as G['SCALE']
_mine = threading.local()  # `trace`, for this thread's innermost compile


class _Trace:
    """The snapshots that one trace has taken, by dynamo's source: the way to a value from the frame."""

    def __init__(self, output: Any) -> None:
        self.context = output.tracing_context
        self.scope = {"L": output.local_scope, "G": output.global_scope}
        self.seen: dict[Any, list[snapshots.Snapshot]] = collections.defaultdict(list)
        self.values: dict[Any, object] = {}  # so that an attribute is read from the object that was traced
        self.sources: dict[int, Any] = {}  # of those objects, by id
        self.unrelated: set[str] = set()  # sources that do not lead to what dynamo traced

    def note(self, source: Any, value: object) -> None:
        self.values.setdefault(source, value)
        self.sources[id(value)] = source
        self.seen[source].append(snapshots.take(value))

    def read(self, source: Any, values: dict[Any, object]) -> object:
        try:
            return source.get_value(self.scope, dict(guards._get_closure_vars()), values)
        except Exception:
            return snapshots.Missing

    def compare(self, source: Any, values: dict[Any, object], kind: str = "") -> None:
        if earlier := self.seen.get(source):
            now = snapshots.take(self.read(source, values))
            same = snapshots.COMPARISONS.get(kind, snapshots.same_contents)
            has_changed = not all(same(snapshot, now) for snapshot in earlier)
            if has_changed and not any(name in source.name for name in self.unrelated):
                for listener in listeners:
                    listener(source.name)


def listen(edits: Edits, listener: Callable[[str], None]) -> None:
    """Tell `listener` of each value that changes during a compile, until the `edits` are undone."""
    listeners.append(listener)
    edits.on_undo(lambda: listeners.remove(listener))
    if vars(convert_frame).get("_guard_noting_values") is _noting_values:
        return
    hooks = (
        (convert_frame, "_compile", "with _guard_noting_values(code): ...", _noting_values),
        (output_graph, "OutputGraph.__init__", "...\n_guard_begin(self, f_code)", _begin),
        (
            builder,
            "VariableBuilder.__call__",
            "with _guard_reading(self.source, value, self.tx): ...",
            _reading,
        ),
        (meta_utils, "MetaTensorDescriber.describe_tensor", "with _guard_copying(t): ...", _copying),
        (nn_module, "initialize_lazy_module", "with _guard_initializing(mod): ...", _initializing),
        (_guards, "GuardsSet.add", "_guard_relying(guard)\n...", _relying),
        (_guards, "Guard.create", "with _guard_comparing(self, builder): ...", _comparing),
    )
    for module, function, change, hook in hooks:
        rewrite(edits, module, function, {BODY: change}, **{f"_guard{hook.__name__}": hook})


def _current() -> _Trace | None:
    trace = getattr(_mine, "trace", None)
    # A backend may run a trace of its own, whose sources have the same names.
    return trace if trace and _guards.TracingContext.try_get() in (None, trace.context) else None


@contextlib.contextmanager
def _noting_values(code: object) -> Iterator[None]:
    outer = getattr(_mine, "code", None), getattr(_mine, "trace", None)
    _mine.code, _mine.trace = code, None
    try:
        yield
    except exc.Unsupported:  # dynamo's verdict on the code, whatever its values
        raise
    except Exception:
        # The error may be the change's doing, such as a dict that grew while dynamo went through it.
        values: dict[Any, object] = {}
        for source in list(_mine.trace.seen) if _mine.trace else ():
            if not DYNAMOS_OWN.search(source.name):
                _mine.trace.compare(source, values)
        raise
    finally:
        _mine.code, _mine.trace = outer


def _begin(output: Any, code: object) -> None:
    """Dynamo may start a trace over, and only the last one counts."""
    if code is getattr(_mine, "code", None):
        _mine.trace = _Trace(output)


@contextlib.contextmanager
def _reading(source: Any, value: object, tracer: Any = None) -> Iterator[None]:
    """Dynamo reads a container or a tensor at some moment inside this block, so look before and after."""
    if trace := _current():
        trace.note(source, value)
        # For the globals of a function that came from a pickle or from exec(), older releases guard those of
        # the module with the same name. The two differ without any change.
        own = getattr(tracer, "f_globals", {})
        if type(value) is ModuleType and value.__name__ == own.get("__name__") and vars(value) is not own:
            trace.unrelated.add(source.name)
    yield
    if trace:
        trace.note(source, value)


def _copying(tensor: object) -> contextlib.AbstractContextManager[None]:
    """The backend makes fake copies of the real tensors, and so reads their properties a second time."""
    trace = _current()
    if trace and id(tensor) in trace.sources:
        return _reading(trace.sources[id(tensor)], tensor)
    return contextlib.nullcontext()


def _subject(guard: Any) -> Any:
    """Later releases put the guard for hasattr() on the object, and name the attribute beside it."""
    attribute = getattr(guard.create_fn, "keywords", {}).get("attr")
    if attribute and guard.create_fn_name() == "HASATTR":
        return AttrSource(guard.originating_source, attribute)
    return guard.originating_source


def _relying(guard: Any) -> None:
    """For whatever dynamo has read without making a variable of it, such as whether an attribute exists."""
    if (trace := _current()) and (source := _subject(guard)) not in trace.seen:
        trace.note(source, trace.read(source, trace.values))


@contextlib.contextmanager
def _comparing(guard: Any, guard_builder: Any) -> Iterator[None]:
    """The builder's cache holds the very objects that it builds dynamo's guards from."""
    trace = _current()
    looks = _subject(guard), guard_builder.src_get_value_cache, guard.create_fn_name()
    if trace:
        trace.compare(*looks)
    yield
    if trace:
        trace.compare(*looks)


@contextlib.contextmanager
def _initializing(module: Any) -> Iterator[None]:
    """A lazy module changes its class and its parameters here, and that is the compile's own doing."""
    was_lazy = "_initialize_hook" in vars(module)
    yield
    if was_lazy and (trace := _current()) and id(module) in trace.sources:
        name = trace.sources[id(module)].name
        for noted in (trace.seen, trace.values):
            for source in [source for source in noted if name in source.name]:
                del noted[source]
