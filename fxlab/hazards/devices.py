"""State that torch keeps in the storage of one thread, and then needs on another."""

import functools

import torch

from ..outcomes import Unavailable
from ..rig.stage import Stage
from .compiling import step


def device_guard(stage: Stage) -> None:
    """Threads compile strictly one after another. The fault is a use after free, so its form varies."""
    if torch.cuda.is_available() or not torch.backends.cuda.is_built():
        raise Unavailable("needs a CUDA build of torch on a machine with no GPU")
    fast = stage.compile(step, dynamic=False)
    for length, name in enumerate(("holder", "bystander", "bystander-2", "bystander-3"), start=2):
        x = torch.ones(length, requires_grad=True)
        stage.alone(name, functools.partial(stage.call, "compile", fast, step, x))


def cudagraph_tls(stage: Stage) -> None:
    """This has not run on a GPU."""
    if not torch.cuda.is_available():
        raise Unavailable("needs a CUDA GPU")
    fast = stage.remedy.wrap(torch.compile(step, mode="reduce-overhead"), step)

    def call(length: int) -> None:
        x = torch.ones(length, device="cuda")
        for what in ("warm up", "record", "replay"):
            stage.note(what)
            stage.require(torch.allclose(fast(x), step(x)), f"{what} gave a wrong value")

    call(4)
    stage.alone("bystander", lambda: call(8))
