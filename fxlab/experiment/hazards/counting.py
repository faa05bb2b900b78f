"""Only warm calls, of a function compiled with fullgraph=True. Some releases count its frames in a global."""

import threading

import torch

from ...results.outcomes import Unavailable
from ..harness import gates
from ..harness.stage import Stage
from .compiling import step

# A call starts the count, reads and stops it, and then stops it once more.
COUNTER = "set_fullgraph_compiled_frame_count"


def fullgraph_count(stage: Stage) -> None:
    if not hasattr(torch._dynamo.eval_frame, COUNTER):
        raise Unavailable("this torch does not count compiled frames")
    fast, x = stage.compile(step, fullgraph=True), stage.ones(4)
    restarted, read = threading.Event(), threading.Event()

    def holder_gate(number: int) -> None:
        if number == 2:
            stage.park("at the end of a call")
        elif number == 4:  # its next call has started the count afresh
            restarted.set()
            read.wait(0 if stage.one_thread or stage.waited else stage.patience)

    def holder() -> None:
        with gates.at_each("c_return", COUNTER, holder_gate):
            fast(x), fast(x)

    def bystander_gate(number: int) -> None:
        if number == 2 and not stage.waited:
            stage.outlast_holder(restarted)

    def bystander() -> None:
        try:
            with gates.at_each("c_call", COUNTER, bystander_gate):
                stage.call("warm call", fast, step, x)
        finally:
            read.set()

    fast(x)
    stage.overlap(holder, bystander)
