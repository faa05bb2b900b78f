"""A compile no longer turns autograd's anomaly mode on for every thread.

Torch: AOTAutograd turns the mode on, to learn which line of the model made each autograd node.
Fails: a warm backward then runs Python while it holds a parameter's lock, and can freeze the process.
Change: leave the mode off, and note autograd's node counter whenever the model's line changes.
Assumes: autograd numbers each thread's nodes in the order in which they are made.
"""

import bisect
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch._aot_autograd import graph_capture_wrappers, logging_utils
from torch.fx import interpreter, traceback

from ..editing.edits import Edits
from ..services.warning import show


class _Lines(threading.local):
    def __init__(self) -> None:
        # Each stack holds for the nodes that were made before its number, and since the previous one.
        self.marks: list[tuple[int, list[str]]] = []
        self.yet_to_run: dict[int, tuple[str, list[str]]] = {}  # backward takes the highest number first


_lines = _Lines()


def apply(edits: Edits) -> None:
    instead = "... if torch.is_anomaly_enabled() else _guard.anomaly_mode.recording_lines()"
    for function in ("create_joint", "create_functional_call"):
        edits.rewrite(graph_capture_wrappers, function, {"torch.autograd.detect_anomaly(": instead})
    marking = "_guard.anomaly_mode.mark()"
    edits.rewrite(
        interpreter, "Interpreter._set_current_node", {"yield": f"...\n{marking}"}, f"{marking}\n..."
    )
    looked_up = {"node.metadata.get('traceback_', [])": "... or _guard.anomaly_mode.stack_of(node)"}
    edits.rewrite(logging_utils, "setup_stacktrace_preservation_hooks", looked_up)


@contextlib.contextmanager
def recording_lines() -> Iterator[None]:
    outer = _lines.marks
    _lines.marks = outer or [(torch.autograd._get_sequence_nr(), [])]
    try:
        yield
    except Exception:
        if _lines.yet_to_run:  # anomaly mode gives this warning when a backward fails, so we do too
            name, stack = _lines.yet_to_run[max(_lines.yet_to_run)]
            said = f"Error detected in {name}. Traceback of forward call that caused the error:\n"
            show(UserWarning(said + "".join(stack)))
        raise
    finally:
        _lines.marks, _lines.yet_to_run = outer, {}


def mark() -> None:
    if _lines.marks:
        stack = traceback.get_current_meta().get("stack_trace", "")
        _lines.marks.append((torch.autograd._get_sequence_nr(), [stack]))


def stack_of(node: Any) -> list[str]:
    if not _lines.marks:
        return []
    mark()
    number, yet_to_run = node._sequence_nr(), _lines.yet_to_run
    index = bisect.bisect_right(_lines.marks, number, key=lambda mark: mark[0])
    stack = _lines.marks[min(index, len(_lines.marks) - 1)][1]
    if node.next_functions:
        yet_to_run[number] = type(node).__name__, stack  # name() may be an attribute of the user's

        def has_run(*gradients: object) -> None:
            yet_to_run.pop(number, None)

        node.register_hook(has_run)
    return stack
