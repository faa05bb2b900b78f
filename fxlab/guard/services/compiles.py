"""The one list of the compiles that are under way, and the one set of hooks in dynamo's entry point."""

import threading
import traceback
from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame
from torch._dynamo.guards import GuardManagerWrapper

from ..editing.edits import PACKAGE, Edits
from ..editing.templates import inside
from . import threads
from .scopes import Scope, new_list

# Each is called with a frame before dynamo looks at it. A result other than None stands in for dynamo's.
on_frame: list[Callable[[Any], Any]] = []
# Each makes a scope that lasts from just before the wait for dynamo's lock until the compile has ended.
around_compile: list[Callable[[], Scope]] = []
# Each is called with dynamo's result and the frame, and may change the result.
on_result: list[Callable[[Any, Any], object]] = []
# The part of dynamo's cache that this compile is for. Earlier releases of torch have only one.
cache_region = getattr(eval_frame, "get_eval_frame_isolate_recompiles_id", lambda: -1)
order_is_fixed = threading.Event()
_set_reordering = eval_frame._set_lru_cache  # type: ignore[attr-defined]


def apply(edits: Edits) -> None:
    edits.needs(threads.apply)
    edits.listen(threads.on_start, _thread_starts)
    edits.rewrite(
        convert_frame,
        "CatchErrorsWrapper.__call__",
        {"self._torchdynamo_orig_backend(": "_guard.compiles.finish(..., frame)"},
        {"with compile_lock": inside("compiles.WholeCompile()", "_compile_scope")},
        "if _result := _guard.compiles.look_at(frame): return _result\n...",
    )
    edits.on_undo(_free_the_order)


def fix_the_order() -> None:
    """Stop dynamo from moving the graph that was used last to the front of its cache."""
    order_is_fixed.set()
    _set_reordering(False)


def _free_the_order() -> None:
    if order_is_fixed.is_set():
        _set_reordering(True)
        order_is_fixed.clear()


class Compile(Scope):
    """A compile, or a part of one, together with what other threads have done since it began."""

    under_way = new_list()

    def __init__(self) -> None:
        self.changed_settings: set[str] = set()
        self.finished_graphs: list[Any] = []

    def begin(self) -> None:
        self.is_beside_threads = threads.has_others()
        super().begin()

    def meet_a_thread(self) -> None:
        """One of the program's threads is about to start."""
        self.is_beside_threads = True


class WholeCompile(Compile):
    def __init__(self) -> None:
        super().__init__()
        self.parts = [make() for make in around_compile.copy()]

    def begin(self) -> None:
        super().begin()
        for part in self.parts:
            part.begin()

    def end(self) -> None:
        for part in reversed(self.parts):
            part.end()
        while self in self.under_way:  # together with any part of it that Ctrl-C has left open
            Scope.end(Compile.mine() or self)


def look_at(frame: Any) -> Any:
    results = [listener(frame) for listener in on_frame.copy()]
    return next(filter(None, results), None)


def finish(result: Any, frame: Any) -> Any:
    for listener in on_result.copy():
        listener(result, frame)
    return result


def cache_entries(frame: Any) -> list[Any]:
    """Return the entries of dynamo's cache for the function of this `frame`."""
    return eval_frame._debug_get_cache_entry_list(frame.f_code)


def never_matching() -> Any:
    """Return dynamo's guards for a cache entry that serves only the call that made it."""
    guards = GuardManagerWrapper()
    guards.root.add_lambda_guard(lambda _: False, ["fxlab.guard: this entry served one call"], None)
    guards.global_scope, guards.closure_vars = {"G": {}}, {}
    guards.diff_guard_root = guards.root
    guards.id_matched_objs = {}
    return guards


def _thread_starts(thread: threading.Thread) -> None:
    if Compile.mine() and _is_started_by_torch():
        vars(thread)["_guard_is_torchs"] = True
        return
    for compile_ in Compile.under_way.copy():
        compile_.meet_a_thread()


def _is_started_by_torch() -> bool:
    """Whether torch or its progress bar is starting this thread, rather than the user's code in the compile.

    This reads the stack, because no hook could replace it: Inductor starts its helpers from many places, and
    through the same calls as anyone. If the answer is a wrong "no", the guard only does needless work.
    """
    modules = (f"{frame.f_globals.get('__name__')}." for frame, _ in traceback.walk_stack(None))
    go_betweens = (f"{PACKAGE}.", "threading.", "concurrent.")
    starter = next((name for name in modules if not name.startswith(go_betweens)), "")
    return starter.startswith(("torch.", "tqdm."))
