import copy
import os
import queue
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch._dynamo
import torch._inductor.compile_fx
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from fxlab import guard
from fxlab.experiment.harness import gates

from .helpers import HOLDERS, WAIT, a_compile, compiled, in_thread, parked


def case_works_in_a_child_forked_during_another_threads_trace():
    guard.install()
    a_compile()
    with parked(lambda: fx.symbolic_trace(lambda x: x + 1)):
        if (pid := os.fork()) == 0:
            signal.alarm(WAIT)
            works = False
            try:
                works = (
                    compiled(lambda x: x + 2)(torch.ones(1)).item() == 3
                    and len(fx.symbolic_trace(nn.ReLU()).graph.nodes) == 3
                )
            finally:
                os._exit(not works)
        assert os.waitpid(pid, 0)[1] == 0


def case_export_runs_beside_compiled_calls():
    guard.install()
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(2)
    twin = copy.deepcopy(model)  # export swaps the parameters of the module that it is given
    fast = compiled(lambda t: twin(t))
    expected = fast(x)
    with parked(lambda: torch.export.export(model, (x,))) as exported:
        assert torch.equal(fast(x), expected)
        assert not torch.compiler.is_exporting()
        cold = ThreadPoolExecutor(1).submit(a_compile)
    assert torch.equal(exported.result().run_decompositions().module()(x), expected)
    assert cold.result(WAIT).shape == (3,)


def case_a_trace_that_waits_for_a_compile_does_not_deadlock():
    from fxlab.guard.services import turns

    guard.install()
    turns.STALL_SECONDS, results = 0.3, []

    def joins(x):
        (thread := threading.Thread(target=lambda: results.append(a_compile()))).start()
        thread.join(WAIT)
        return x + 1

    def waits_on_a_future(x):
        results.append(in_thread(lambda: compiled(lambda t: t - 1)(torch.ones(1))))
        return x + 1

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for traced in (joins, waits_on_a_future):
            assert fx.symbolic_trace(traced)(1) == 2
    assert len(results) == 2
    assert any("gave up waiting" in str(warning.message) for warning in caught)


def case_dynamos_lock_may_be_held_by_the_user():
    captured_before = torch._dynamo.convert_frame.compile_lock
    guard.install()
    for lock in (captured_before, torch._dynamo.convert_frame.compile_lock):
        with lock:
            assert fx.symbolic_trace(lambda x: x + 1)(1) == 2
            assert a_compile().shape == (3,)


def case_backward_on_another_thread_recomputes_beside_a_compile():
    """As autograd's device threads do: checkpoint's second forward, and the backward's own compile."""
    guard.install()
    fast, x = compiled(lambda t: t.sin() * 2), torch.ones(3, requires_grad=True)
    loss = checkpoint(fast, x, use_reentrant=False).sum()
    with parked(a_compile):
        backward = ThreadPoolExecutor(1).submit(loss.backward)
    backward.result(WAIT)
    assert torch.allclose(x.grad, 2 * x.cos())


def impatient():
    from fxlab.guard.services import turns

    turns.STALL_SECONDS = 0.3
    guard.install()


def polling(pause):
    def wait(future):
        deadline = time.monotonic() + WAIT
        while not future.done() and time.monotonic() < deadline:
            pause()

    return wait


def case_every_added_wait_ends_with_a_warning():
    impatient()
    waits = (lambda future: future.result(WAIT), polling(lambda: time.sleep(0.001)), polling(int))
    for hold in HOLDERS.values():
        for wait in waits:

            def inside(wait=wait):
                wait(future := ThreadPoolExecutor(1).submit(fx.symbolic_trace, nn.ReLU()))
                assert len(future.result(0).graph.nodes) == 3

            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                hold(inside)
            assert any("gave up waiting" in str(warning.message) for warning in caught)
    assert type(vars(nn.Module)["__call__"]) is type(a_compile)
    assert guard.waits_given_up() == len(HOLDERS) * len(waits)
    warnings.filterwarnings("error", "fxlab")
    HOLDERS["compile"](lambda: in_thread(fx.symbolic_trace, nn.ReLU()))


def case_a_trace_that_adds_nodes_and_a_build_both_keep_their_turn():
    """The lock reads a clock that this test moves, and tells the test each time that the waiter reads it."""
    from fxlab.guard.services import turns

    waiting, clock, readings = [], SimpleNamespace(now=1.0), queue.SimpleQueue()

    def monotonic():
        if threading.current_thread() is not threading.main_thread():
            readings.put(clock.now)
        return clock.now

    def outlast_the_limit(step):
        waiting.append(ThreadPoolExecutor(1).submit(fx.symbolic_trace, nn.ReLU()))
        for _ in range(4):
            clock.now += 0.6 * turns.STALL_SECONDS
            for _ in range(4):  # enough for the waiter to have judged this moment
                while readings.get(timeout=WAIT) != clock.now:
                    pass
            step()
        assert not waiting[-1].done()

    turns.time = SimpleNamespace(monotonic=monotonic)
    guard.install()
    fx.symbolic_trace(lambda x: outlast_the_limit(x.sin))
    waiting[0].result(WAIT)
    torch._inductor.compile_fx.wrap_compiler_debug = lambda *_, **__: lambda *_, **__: outlast_the_limit(int)
    HOLDERS["compile"](lambda: torch._inductor.compile_fx.compile_fx_inner(None, []))
    waiting[1].result(WAIT)
    assert guard.waits_given_up() == 0


def case_a_thread_that_keeps_tracing_starves_nobody():
    guard.install()
    stop = threading.Event()

    def keep_tracing():
        while not stop.is_set():
            make_fx(torch.sin)(torch.ones(1))

    tracers = [ThreadPoolExecutor(1).submit(keep_tracing) for _ in range(2)]
    try:
        assert in_thread(a_compile).shape == (3,)
    finally:
        stop.set()
    for tracer in tracers:
        tracer.result(WAIT)


def case_eager_control_flow_waits_for_nobody():
    from fxlab.guard.services import turns

    def sine(x):
        return x.sin()

    def cosine(x):
        return x.cos()

    def step():
        x = torch.ones(2, requires_grad=True)
        torch.cond(x.sum() > 0, sine, cosine, (x,)).sum().backward()
        return x.grad.tolist()

    turns.STALL_SECONDS = 10 * WAIT
    guard.install()
    expected, _ = step(), step()
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(2)
    for activity in (
        a_compile,
        lambda: make_fx(model)(x).code,
        lambda: str(torch.export.export(model, (x,))),
    ):
        with parked(activity) as beside:
            assert step() == expected
        assert str(beside.result()) == str(activity())


def case_a_thread_that_waits_for_a_trace_keeps_its_own_autograd_setting():
    def trace(is_multithreaded):
        with torch.autograd.set_multithreading_enabled(is_multithreaded):
            fx.symbolic_trace(until_the_main_thread_waits)

    def until_the_main_thread_waits(x):
        inside.set()
        assert gates.hold(bool, [threading.main_thread()], WAIT) == "waiting"
        return x

    guard.install()
    a_compile()
    for mine in (True, False):
        torch._dynamo.reset()
        inside = threading.Event()
        tracing = ThreadPoolExecutor(1).submit(trace, not mine)
        assert inside.wait(WAIT), tracing.result(0)
        with torch.autograd.set_multithreading_enabled(mine):
            a_compile()
            assert torch._C._is_multithreading_enabled() is mine
        tracing.result(WAIT)


def case_a_build_that_waits_for_a_turn_does_not_lengthen_its_own_wait():
    from fxlab.guard.services import turns

    def traced(x):
        ThreadPoolExecutor(1).submit(turns.Build().run, turns.Turn().wait).result(WAIT)
        return x

    guard.install()
    turns.STALL_SECONDS = 0.2
    fx.symbolic_trace(traced)
    assert guard.waits_given_up() == 1
