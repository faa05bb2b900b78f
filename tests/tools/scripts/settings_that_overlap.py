"""Two threads' blocks overlap, so each of these settings stays at its temporary value."""

import contextlib
import threading

import torch


@contextlib.contextmanager
def precision(owner):
    found, owner.fp32_precision = owner.fp32_precision, "ieee"
    yield
    owner.fp32_precision = found


def second(block, entered, leave):
    with block():
        entered.set()
        leave.wait(60)


for block in (
    lambda: torch.compiler.set_stance("force_eager"),
    lambda: precision(torch.backends.cudnn.conv),
    lambda: precision(torch.backends.cudnn.rnn),
):
    entered, leave = threading.Event(), threading.Event()
    thread = threading.Thread(target=second, args=(block, entered, leave))
    with block():
        thread.start()
        entered.wait(60)
    leave.set()
    thread.join(60)
torch.compiler.set_stance("default")
torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # a compile writes the precisions back
