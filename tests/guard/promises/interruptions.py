"""Stop at each place in the guard's own code where CPython can run a signal handler, and do what one might.

The step must then run again, on this thread and on another, and give what plain torch gives.
"""

import inspect
import os
import random
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import fx, nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from fxlab import guard
from fxlab.guard.editing import edits

from .helpers import WAIT
from .install import applied, differences, everything, load_what_install_loads

GUARD = str(Path(guard.__file__).parent)
EVERY = int(os.environ.get("FXLAB_INTERRUPT_EVERY", "0"))  # 1 tries every place of the slow steps too
other = ThreadPoolExecutor(1)
kept = []  # a notebook keeps the last traceback, and so every frame that was interrupted


def a_checkpoint():
    gradients = []
    for is_reentrant in (True, False):
        x = torch.ones(16, requires_grad=True)
        checkpoint(lambda x: dropout(dropout(x)), x, use_reentrant=is_reentrant).sum().backward()
        gradients.append(x.grad.tolist())
    return gradients


def a_draw_and_a_seed():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        return torch.rand(2).tolist()


def a_compile():
    torch._dynamo.reset_code(function.__code__)
    return torch.compile(function, backend="eager")(torch.ones(2)).tolist()


def function(x):
    return x * torch.rand(2)


def a_trace():
    return fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.ReLU())).code


def an_export():
    model = nn.Sequential(nn.ReLU())
    model.history = []
    return str(torch.export.export(model, (torch.ones(2),)).graph)


def seeded(step):
    """What the `step` gives, the numbers after it, and the switches that it might leave on or off."""
    torch.manual_seed(1)
    random.seed(1)
    found = step(), torch.rand(2).tolist(), random.random()
    switches = torch.is_grad_enabled(), torch._C._is_multithreading_enabled(), torch.backends.mkldnn.enabled
    flags = fx._symbolic_trace.is_fx_symbolic_tracing(), torch.compiler.is_compiling(), type(random)
    return found, switches, flags, torch.default_generator.initial_seed()


def at_each_place(visit, step):
    """Run the `step`. Call visit(place) as each function of the guard starts, and after its calls into C."""

    def listen(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(GUARD):
            caller = frame.f_back  # a shared function counts once for each place that calls it
            visit((frame.f_code.co_qualname, frame.f_lineno, event, caller.f_code.co_name, caller.f_lineno))

    torch._dynamo.eval_frame.skip_code(listen.__code__)
    sys.setprofile(listen)
    try:
        return step()
    finally:
        sys.setprofile(None)


def interrupted(step, place, handler):
    """Return the `step`'s result if the `handler` runs at this `place`, and whether it was reached."""
    reached = []

    def visit(here):
        if here == place and not reached:
            reached.append(here)
            handler()

    def ignored(error):
        """Closing a generator looks like a call to a profiler, but no signal handler runs there."""
        if inspect.isgenerator(error.object) and place[2] == "call":
            reached.clear()

    sys.unraisablehook = ignored
    try:
        return seeded(lambda: at_each_place(visit, step)), reached
    except KeyboardInterrupt as error:
        kept.append(error)
        return "interrupted", reached


def ctrl_c():
    raise KeyboardInterrupt


def forks_a_child_that_draws():
    if not (child := os.fork()):
        try:
            torch.get_rng_state()
            # This thread may be halfway into a trace, where torch itself cannot take a draw.
            ThreadPoolExecutor(1).submit(torch.rand, 1).result(WAIT)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    deadline = time.monotonic() + WAIT
    while (ended := os.waitpid(child, os.WNOHANG)) == (0, 0):
        assert time.monotonic() < deadline, "the child hangs"
        time.sleep(0.001)
    assert ended == (child, 0), "the child could not draw"


HANDLERS = {
    "Ctrl-C": ctrl_c,
    "a save": torch.get_rng_state,
    "a wait": lambda: other.submit(torch.get_rng_state).result(WAIT),
    "a fork": forks_a_child_that_draws,
}


def survives_every_interruption(step, every=1, prepare=guard.install):
    other.submit(int).result(WAIT)
    expected = seeded(step)
    prepare()
    places = {}
    for _ in range(2):  # the first run imports, and registers the kernels
        places.clear()
        assert seeded(lambda: at_each_place(places.setdefault, step)) == expected
    assert len(places) > 10
    for number, place in enumerate(list(places)[:: EVERY or every]):
        for name, handler in HANDLERS.items():
            if name == "a fork" and number % 8 and not EVERY:
                continue
            # From 2.12 dynamo's C++ calls random.setstate, and drops any error, on plain torch too.
            if name == "Ctrl-C" and place[0] == "is_unwanted":
                continue
            found, reached = interrupted(step, place, handler)
            assert found == ("interrupted" if name == "Ctrl-C" and reached else expected), (
                name,
                place,
                found,
            )
            assert seeded(step) == expected, (name, place, "again")
            assert other.submit(seeded, step).result(WAIT) == expected, (name, place, "on another thread")
            assert guard.waits_given_up() == 0, (name, place)
    print(len(places), "places")


def case_a_draw_and_a_seed():
    survives_every_interruption(a_draw_and_a_seed)


def case_a_checkpoint_and_its_backward_pass():
    survives_every_interruption(a_checkpoint)


def case_a_symbolic_trace():
    survives_every_interruption(a_trace)


def case_a_compile():
    survives_every_interruption(a_compile, every=12)


def case_an_export():
    survives_every_interruption(an_export, every=12)


def case_install_and_uninstall():
    # Between them they edit functions and attributes, need services, listen, and wait for an import.
    patches = ["compiling_flag", "shared_generator", "cuda_graph_steps"]

    def install_and_uninstall():
        assert applied() in ([], whole), "half of the guard was left"
        gradients = a_checkpoint()
        guard.install(only=patches)
        guard.uninstall()
        assert not edits.owners
        return gradients

    guard.install(only=patches)
    whole = applied()  # a later torch does not need them all
    guard.uninstall()
    load_what_install_loads()
    a_checkpoint()
    before = everything()
    survives_every_interruption(install_and_uninstall, every=12, prepare=int)
    assert differences(before) == []
