"""What the guard promises, one function for each case. test_guard.py runs each in a process of its own.

python guard_cases.py [NAME ...] prints each case's outcome as JSON.
"""

import asyncio
import copy
import faulthandler
import json
import math
import os
import queue
import random
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.thread import _WorkItem
from contextlib import contextmanager, suppress

import torch
import torch._dynamo
import torch._inductor.compile_fx
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from fxlab import guard
from fxlab.rig import gates
from fxlab.studies.shared_state import snapshot

WAIT = 60
CASES = {}


def case(function):
    CASES[function.__name__] = function


def in_thread(function, *args):
    return ThreadPoolExecutor(1).submit(function, *args).result(WAIT)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **options)


@contextmanager
def parked(activity):
    """Hold another thread inside the next Tracer.trace that activity() reaches."""
    inside, leave = threading.Event(), threading.Event()

    def holder():
        gates.in_next_trace(lambda: (inside.set(), leave.wait(WAIT)))
        return activity()

    future = ThreadPoolExecutor(1).submit(holder)
    assert inside.wait(WAIT), future.result(0)
    try:
        yield future
    finally:
        leave.set()
        future.result(WAIT)


def a_compile():
    return compiled(lambda x: x.cos() + 1)(torch.ones(3))


def everything():
    """Every attribute of torch, and the code of every function, plus what the guard touches elsewhere."""
    from triton.runtime.autotuner import Autotuner

    found = snapshot()
    for name, value in list(found.items()):
        while type(value) is type(everything):
            found[name := name + ".code"] = value.__code__
            value = vars(value).get("__wrapped__")
    found.update(
        {f"type of {name}": type(m) for name, m in list(sys.modules.items()) if name.startswith("torch")}
    )
    found.update({f"Autotuner.{name}": value for name, value in vars(Autotuner).items()})
    elsewhere = (threading.Thread.start, random.getstate, random.setstate, _WorkItem.__init__)
    return {**found, **{function.__qualname__: function.__code__ for function in elsewhere}}


def differences(before):
    after = everything()
    changed = [name for name in before if name not in after or after[name] is not before[name]]
    return changed + [name for name in after if name not in before and not name.endswith("__annotations__")]


def load_what_install_loads():
    import importlib

    for name in guard.status():
        importlib.import_module(f"fxlab.guard.{name}")
    for name in importlib.import_module("fxlab.guard.write_backs").REAL_CODE:
        importlib.import_module(name)
    torch.cuda.device_count()
    everything()


@case
def uninstall_restores_the_very_same_objects():
    load_what_install_loads()
    before = everything()
    guard.install()
    assert len(differences(before)) > 10
    guard.install()
    guard.uninstall()
    assert differences(before) == []
    assert {status.state for status in guard.status().values()} == {"not installed"}


@case
def a_failed_install_changes_nothing():
    from fxlab.guard import triton_autotuner

    load_what_install_loads()
    before = everything()
    triton_autotuner.apply = lambda edits: 1 / 0
    try:
        guard.install()
    except ZeroDivisionError:
        assert differences(before) == []
    else:
        raise AssertionError("install hid the error")


@case
def a_patch_that_cannot_apply_warns_and_the_rest_stay():
    fx.traceback.get_current_meta.__code__ = (lambda: {}).__code__
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        guard.install()
    status = guard.status()
    assert status["node_meta"].state == "cannot apply"
    assert "get_current_meta" in status["node_meta"].reason
    assert any("node_meta" in str(warning.message) for warning in caught)
    assert status["module_calls"].state == "applied"
    assert not [name for name in vars(fx.traceback) if name.startswith("_guard")]


@case
def status_follows_the_features_of_this_torch():
    guard.install()
    states = {name: status.state for name, status in guard.status().items()}
    assert "cannot apply" not in states.values()
    shared_flag = "_is_fx_tracing_flag" in vars(fx._symbolic_trace)
    assert states["tracing_flag"] == ("applied" if shared_flag else "not needed")


@case
def works_when_installed_after_wrapping_and_again_after_uninstall():
    graphs = []
    fast = compiled(lambda x: x * 2, lambda graph, _: graphs.append(graph) or graph.forward, dynamic=True)
    fast(torch.ones(2))
    for _ in range(2):
        guard.uninstall()
        guard.install()
        with parked(lambda: fx.symbolic_trace(lambda x: x + 1)):
            assert fast(torch.ones(2)).tolist() == [2, 2]
    guard.uninstall()
    assert fast(torch.ones(2)).tolist() == [2, 2]
    assert len(graphs) == 1
    assert torch._dynamo.config.assume_static_by_default


@case
def works_in_a_child_forked_during_another_threads_trace():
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


def seeded_program():
    def drawing_backend(graph, inputs):
        torch.rand(3), random.random()
        time.sleep(0.05)  # long enough for a polling thread to wake
        return graph.forward

    torch._dynamo.reset()
    torch.manual_seed(1)
    random.seed(1)
    out = compiled(lambda x: nn.functional.dropout(x) * random.random(), drawing_backend)(torch.ones(8))
    return out.tolist(), torch.rand(2).tolist(), random.random()


@case
def seeded_results_are_identical_alone_and_beside_idle_threads():
    expected, stop = seeded_program(), threading.Event()

    def poll():
        while not stop.is_set():
            time.sleep(0.005)

    guard.install()
    assert seeded_program() == expected
    for idle in (stop.wait, poll):
        threading.Thread(target=idle, daemon=True).start()
        assert seeded_program() == expected, idle


@case
def when_both_draw_nothing_repeats():
    guard.install()
    draws, pool = [], ThreadPoolExecutor(1)

    def draw():
        draws.extend([torch.rand((), dtype=torch.float64).item(), random.random()])

    def short_lived():
        (thread := threading.Thread(target=draw)).start()
        thread.join(WAIT)

    pool.submit(draw).result(WAIT)
    for other in (lambda: pool.submit(draw).result(WAIT), short_lived):

        def backend(graph, inputs, other=other):
            torch.rand(()), random.random()
            other()
            return graph.forward

        compiled(lambda x: x + 1, backend)(torch.ones(1))
        for _ in range(6):
            draw()
    assert len(set(draws)) == len(draws) == 30


@case
def the_users_own_restores_still_work():
    guard.install()

    def replay(x):
        state = random.getstate()
        first = random.random()
        in_thread(random.random)
        random.setstate(state)
        return x + (first == random.random())

    assert replay(torch.zeros(1)).item() == 1
    state = torch.random.get_rng_state()
    first = in_thread(torch.rand, 2)
    torch.random.set_rng_state(state)
    assert torch.equal(torch.rand(2), first)


@case
def config_reaches_workers_exactly_as_without_the_guard():
    def observe():
        config, pool = torch._dynamo.config, ThreadPoolExecutor(1)
        seen = [pool.submit(lambda: config.recompile_limit).result(WAIT)]
        with config.patch(cache_size_limit=21), torch._inductor.config.patch({"triton.cudagraphs": True}):
            seen.append(in_thread(lambda: (config.recompile_limit, torch._inductor.config.triton.cudagraphs)))
            seen.append(pool.submit(lambda: config.recompile_limit).result(WAIT))
            config.recompile_limit = 22
            seen.append(config.recompile_limit)
        return [*seen, config.recompile_limit]

    expected = observe()
    guard.install()
    assert observe() == expected
    decorated = torch._dynamo.config.patch(recompile_limit=5)(lambda: torch._dynamo.config.recompile_limit)
    guard.uninstall()
    assert (decorated(), torch._dynamo.config.recompile_limit) == (5, 8)


@case
def export_runs_beside_compiled_calls():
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


@case
def one_thread_traces_the_same_graphs():
    class Leaves(fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, nn.ReLU)

    def graphs():
        model, q = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(1, 1, 4, 4)
        return [
            str(Leaves().trace(model)),
            fx.symbolic_trace(lambda x: x / math.sqrt(x.size(0))).code,
            make_fx(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))(torch.ones(2)).code,
            make_fx(lambda t: flex_attention(t, t, t))(q).code,
            make_fx(lambda x: torch.autograd.grad(x.sin().sum(), x))(torch.ones(2, requires_grad=True)).code,
        ]

    expected = graphs()
    guard.install()
    assert graphs() == expected


@case
def traced_code_may_hand_work_to_threads():
    class Parallel(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def forward(self, x):
            return in_thread(self.layer, x)

    expected = fx.symbolic_trace(Parallel()).code
    guard.install()
    assert fx.symbolic_trace(Parallel()).code == expected
    layer, x = compiled(nn.Linear(2, 2)), torch.ones(2)
    with parked(a_compile):
        replicas = [ThreadPoolExecutor(1).submit(layer, x) for _ in range(2)]
    assert torch.equal(*(replica.result(WAIT) for replica in replicas))


@case
def a_trace_that_waits_for_a_compile_does_not_deadlock():
    from fxlab.guard import turn_lock

    guard.install()
    turn_lock.STALL_SECONDS, results = 0.3, []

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
    assert any("has not moved" in str(warning.message) for warning in caught)


@case
def dynamos_lock_may_be_held_by_the_user():
    captured_before = torch._dynamo.convert_frame.compile_lock
    guard.install()
    for lock in (captured_before, torch._dynamo.convert_frame.compile_lock):
        with lock:
            assert fx.symbolic_trace(lambda x: x + 1)(1) == 2
            assert a_compile().shape == (3,)


@case
def backward_on_another_thread_recomputes_beside_a_compile():
    """As autograd's device threads do: checkpoint's second forward, and the backward's own compile."""
    guard.install()
    fast, x = compiled(lambda t: t.sin() * 2), torch.ones(3, requires_grad=True)
    loss = checkpoint(fast, x, use_reentrant=False).sum()
    with parked(a_compile):
        backward = ThreadPoolExecutor(1).submit(loss.backward)
    backward.result(WAIT)
    assert torch.allclose(x.grad, 2 * x.cos())


@case
def a_reused_graph_is_one_whose_guards_pass():
    guard.install()
    fast = compiled(lambda x, n: x * n, dynamic=False)
    with parked(lambda: fast(torch.ones(2), 2)):
        futures = [ThreadPoolExecutor(1).submit(fast, torch.ones(2), n) for n in (2, 3)]
    assert [future.result(WAIT).tolist() for future in futures] == [[2, 2], [3, 3]]


@case
def compiled_code_may_use_what_the_guard_patches():
    def replays(x):
        state = random.getstate()
        random.setstate(state)
        torch.random.set_rng_state(torch.random.get_rng_state())
        return x + 1

    def patches(x):
        with torch._dynamo.config.patch(recompile_limit=3):
            return x + torch._dynamo.config.recompile_limit

    def annotates(x):
        with fx.traceback.annotate({"a": 1}):
            return x + torch.compiler.is_compiling() + torch.compiler.is_exporting()

    def starts_a_thread(x):
        (thread := threading.Thread(target=int)).start()
        thread.join(WAIT)
        return x + 1

    def asks(x):
        asked = fx.traceback.has_preserved_node_meta(), fx._symbolic_trace.is_fx_tracing()
        return x + sum(asked) + len(fx.traceback.get_current_meta())

    def traces(x):
        return fx.symbolic_trace(nn.ReLU())(x + 1) + make_fx(torch.sin)(x)(x)

    def attempt(function, **options):
        torch._dynamo.reset()
        breaks, graphs = torch._dynamo.utils.counters["graph_break"], []
        breaks.clear()
        torch._dynamo.utils.warn_once_cache.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                fast = compiled(function, lambda graph, _: graphs.append(graph.code) or graph, **options)
                got = fast(torch.ones(1)).item()
            except Exception as error:
                got = type(error).__name__
        reasons = [re.sub("0x[0-9a-f]+", "", reason) for reason in breaks]
        return function.__name__, got, graphs, reasons, [str(warning.message) for warning in caught]

    def observe():
        functions = (replays, patches, annotates, starts_a_thread, asks, traces)
        return [(attempt(function), attempt(function, fullgraph=True)) for function in functions]

    observe()  # some warnings come only once
    expected = observe()
    guard.install()
    differing = [pair for pair in zip(observe(), expected, strict=True) if pair[0] != pair[1]]
    assert not differing, differing


@case
def no_object_is_swapped_for_another():
    load_what_install_loads()
    before = everything()
    guard.install()
    after = everything()
    swapped = {name for name in before if after[name] is not before[name]}
    others = {name for name in swapped if not isinstance(before[name], type(a_compile.__code__))}
    assert {name for name in others if "set_fullgraph_compiled_frame_count" not in name} == {
        "torch._dynamo.convert_frame.compile_lock"
    }


@case
def no_frame_is_added_to_a_stack():
    stacks = []

    class Looks(nn.Module):
        def forward(self, x):
            stacks.append([(frame.filename, frame.lineno) for frame in traceback.extract_stack()])
            return x + 1

    def backend(graph, inputs):
        Looks()(1)
        return graph

    model, x = nn.Sequential(Looks()), torch.ones(1)
    a_compile()  # the first one wraps Tracer.trace for good
    for prepare in (int, guard.install):
        prepare()
        torch._dynamo.reset()
        fx.symbolic_trace(model), make_fx(model)(x), compiled(torch.sin, backend)(x)
        torch.export.export(model, (x,))
    assert len(stacks) == 8
    assert stacks[:4] == stacks[4:], [
        set(old) ^ set(new) for old, new in zip(stacks, stacks[4:], strict=False)
    ]


@case
def the_flags_may_be_written_by_other_libraries():
    from unittest import mock

    guard.install()
    if hasattr(torch.compiler, "_is_exporting_flag"):
        with mock.patch("torch.compiler._is_exporting_flag", True):
            assert torch.compiler.is_exporting()
        assert not torch.compiler.is_exporting()
    if not hasattr(fx._symbolic_trace, "_is_fx_tracing_flag"):
        return

    def traced(x):
        assert fx._symbolic_trace._is_fx_tracing_flag
        with mock.patch.object(fx._symbolic_trace, "_is_fx_tracing_flag", False):
            assert compiled(torch.neg, lambda graph, _: graph.forward)(torch.ones(1)).item() == -1
        assert fx._symbolic_trace.is_fx_tracing()
        return x

    fx.symbolic_trace(traced)
    with parked(lambda: fx.symbolic_trace(lambda x: x + 1)):
        assert not fx._symbolic_trace.is_fx_tracing()
    assert not fx._symbolic_trace._is_fx_tracing_flag


def impatient():
    from fxlab.guard import turn_lock

    turn_lock.STALL_SECONDS, turn_lock.BUSY_SECONDS = 0.3, 1.5
    guard.install()


def polling(pause):
    def wait(future):
        deadline = time.monotonic() + WAIT
        while not future.done() and time.monotonic() < deadline:
            pause()

    return wait


HOLDERS = {
    "compile": lambda inside: compiled(lambda x: x * 3, lambda graph, _: (inside(), graph)[1])(torch.ones(1)),
    "symbolic_trace": lambda inside: fx.symbolic_trace(lambda x: (inside(), x)[1]),
    "make_fx": lambda inside: make_fx(lambda x: (inside(), x)[1])(torch.ones(1)),
}


@case
def every_added_wait_ends_with_a_warning():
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
            assert any("has not moved" in str(warning.message) for warning in caught)
    assert type(vars(nn.Module)["__call__"]) is type(a_compile)
    warnings.filterwarnings("error", "fxlab")
    HOLDERS["compile"](lambda: in_thread(fx.symbolic_trace, nn.ReLU()))


def in_new_places(seconds, depth=0):
    time.sleep(0.1)
    if depth < 10 * seconds:
        in_new_places(seconds, depth + 1)


@case
def a_long_healthy_compile_keeps_its_turn():
    impatient()
    for work in (lambda: subprocess.run(["sleep", "2"], timeout=WAIT), lambda: in_new_places(2)):
        waiting = []

        def inside(work=work, waiting=waiting):
            waiting.append(ThreadPoolExecutor(1).submit(fx.symbolic_trace, nn.ReLU()))
            work()
            assert not waiting[0].done()

        HOLDERS["compile"](inside)
        waiting[0].result(WAIT)


@case
def a_thread_that_keeps_tracing_starves_nobody():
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


@case
def eager_control_flow_waits_for_nobody():
    from fxlab.guard import turn_lock

    def sine(x):
        return x.sin()

    def cosine(x):
        return x.cos()

    def step():
        x = torch.ones(2, requires_grad=True)
        torch.cond(x.sum() > 0, sine, cosine, (x,)).sum().backward()
        return x.grad.tolist()

    turn_lock.STALL_SECONDS = 10 * WAIT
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


@contextmanager
def busy_company():
    """Threads that run all the time, and never draw."""
    stop = threading.Event()

    async def tick():
        while not stop.is_set():
            await asyncio.sleep(0.001)

    def beat():
        while not stop.wait(0.001):
            json.dumps({"alive": time.time()})

    company = [ThreadPoolExecutor(1).submit(job) for job in (lambda: asyncio.run(tick()), beat)]
    try:
        yield
    finally:
        stop.set()
        for future in company:
            future.result(WAIT)


@case
def seeded_results_are_identical_beside_threads_that_never_draw():
    @torch.compiler.assume_constant_result
    def noise():
        return torch.randn(()).item() + random.gauss(0, 1)

    def drawing_compiler(graph, inputs):
        torch.ops.aten.rand.default([2]), torch.empty(2).normal_(), random.shuffle([1, 2, 3])
        return graph

    def after_aot(graph, inputs):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs), torch.rand(1)

    def observe():
        seen = [seeded_program()]
        inner = torch._dynamo.backends.common.aot_autograd(fw_compiler=drawing_compiler)
        for backend in ("aot_eager", inner, lambda graph, inputs: after_aot(graph, inputs)[0]):
            torch._dynamo.reset()
            model = nn.Sequential(nn.LazyLinear(4), nn.Dropout())
            out = compiled(lambda x, model=model: model(x) + noise() * random.random(), backend)(
                torch.ones(2)
            )
            seen.append((out.tolist(), torch.rand(1).item(), random.random()))
        return seen

    expected = observe()
    guard.install()
    with busy_company():
        assert observe() == expected
    assert sys.getprofile() is None


@case
def a_draw_beside_a_lazy_modules_own_is_not_repeated():
    guard.install()
    draws = []

    class Lazy(nn.LazyLinear):
        def reset_parameters(self):
            super().reset_parameters()
            draws.append(in_thread(torch.rand, ()).item())

    model = Lazy(2)
    compiled(lambda x: model(x))(torch.ones(2))
    draws += [torch.rand(()).item() for _ in range(20)]
    assert len(set(draws)) == len(draws) == 22


@case
def a_worker_is_traced_however_it_gets_its_work():
    def by_thread(function, *args):
        out = []
        (thread := threading.Thread(target=lambda: out.append(function(*args)))).start()
        thread.join(WAIT)
        return out[0]

    jobs, answers, pool = queue.Queue(), queue.Queue(), ThreadPoolExecutor(1)

    def serve():
        with suppress(queue.Empty):
            while job := jobs.get(timeout=WAIT):
                answers.put(job[0](*job[1]))

    def by_queue(function, *args):
        jobs.put((function, args))
        return answers.get(timeout=WAIT)

    def by_pool(function, *args):
        return pool.submit(function, *args).result(WAIT)

    class Model(nn.Module):
        def __init__(self, hand):
            super().__init__()
            self.hand, self.layer = hand, nn.Linear(2, 2)

        def branch(self, given):
            return self.layer.bias * 2 + given["x"] * fx._symbolic_trace.is_fx_tracing()

        def forward(self, x):
            with fx.traceback.annotate({"a": 1}):
                x = self.hand(self.layer, self.hand(self.branch, {"x": x}))
            return x if self.hand is by_queue else x + self.hand(lambda: self.layer.weight.sum())

    def observe():
        with fx.traceback.preserve_node_meta():
            graphs = [fx.symbolic_trace(Model(hand)) for hand in (by_thread, by_pool, by_queue)]
        return [(graph.code, [node.meta.get("custom") for node in graph.graph.nodes]) for graph in graphs]

    threading.Thread(target=serve, daemon=True).start()
    expected = observe()
    guard.install()
    assert observe() == expected, (observe(), expected)


@case
def a_bystander_may_use_the_model_that_is_being_traced():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x + 1)

    guard.install()
    model, x = Model(2, 2), torch.ones(2)
    expected, batch = model(x), torch.ones(2)
    freed = weakref.ref(batch)
    with parked(lambda: fx.symbolic_trace(model)):
        assert torch.equal(model(batch), expected) and type(model.weight) is nn.Parameter
    del batch
    assert freed() is None


@case
def an_old_torch_gets_one_clear_line():
    torch.__version__ = "2.9.1+cpu"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        guard.install()
    assert [str(warning.message) for warning in caught] == [
        "fxlab.guard needs torch 2.11 or later, and this is torch 2.9.1+cpu: nothing is guarded"
    ]
    assert {status.state for status in guard.status().values()} == {"cannot apply"}


@case
def a_graph_traced_while_a_setting_moved_and_moved_back_is_not_kept():
    guard.install()
    steps = [torch.float32, torch.bfloat16]

    @torch.compiler.assume_constant_result
    def loader_moves():
        return bool(steps) and in_thread(torch.set_default_dtype, steps.pop())

    def serve(x):
        loader_moves()
        filled = torch.full((2,), 1001.0, dtype=torch.get_default_dtype())
        loader_moves()
        return x + filled

    fast = compiled(serve)
    assert [fast(torch.zeros(2)).tolist() for _ in range(2)] == [[1001, 1001]] * 2
    assert not steps


@case
def a_setting_that_another_thread_changes_for_good_stays_changed():
    guard.install()
    changes = [
        (lambda: torch.set_default_dtype(torch.float64), lambda: torch.get_default_dtype() is torch.float64),
        (lambda: torch._C._set_deterministic_algorithms(True), torch.are_deterministic_algorithms_enabled),
        (lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True), torch._C._get_cublas_allow_tf32),
    ]
    for change, holds in changes:
        HOLDERS["compile"](lambda change=change: in_thread(change))
        assert holds()


@case
def a_backends_own_change_to_a_setting_is_still_undone():
    guard.install()
    with busy_company():
        HOLDERS["compile"](lambda: (torch.set_default_dtype(torch.float64), time.sleep(0.02)))
    assert torch.get_default_dtype() is torch.float32


@case
def a_setting_that_never_rests_ends_in_a_warning():
    def flicker():
        torch.set_default_dtype(torch.float64)
        torch.set_default_dtype(torch.float32)

    guard.install()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert HOLDERS["compile"](lambda: in_thread(flicker)).item() == 3
    assert any("is not kept" in str(warning.message) for warning in caught)


@case
def the_users_own_anomaly_mode_works():
    guard.install()
    x = torch.full((2,), -1.0, requires_grad=True)
    with torch.autograd.detect_anomaly():
        try:
            compiled(torch.sqrt)(x).sum().backward()
        except RuntimeError as error:
            assert "returned nan" in str(error), error
        else:
            raise AssertionError("the nan went unnoticed")


@case
def a_backward_that_fails_to_trace_still_names_its_forward():
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + 1)
        backward = staticmethod(lambda context, gradient: 1 / 0)

    broken = torch.compiler.allow_in_graph(lambda x: Broken.apply(x))
    guard.install()
    with warnings.catch_warnings(record=True) as caught, suppress(torch._dynamo.exc.BackendCompilerFailed):
        warnings.simplefilter("always")
        compiled(lambda x: broken(x.sin()))(torch.ones(1, requires_grad=True))
    assert any(re.search("(?s)in BrokenBackward.*broken.x.sin", str(w.message)) for w in caught), caught


@case
def cuda_graph_state_is_each_threads_own_and_survives_its_exit():
    from torch._inductor import compile_fx, cudagraph_trees

    class AsksInBackward(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + 1)
        backward = staticmethod(lambda context, gradient: (owners.append(replay([])), gradient)[1])

    def record(*args, **options):
        owner = cudagraph_trees.get_container(0)
        return lambda inputs: owner

    def train():
        owners.append(replay([]))
        AsksInBackward.apply(torch.ones(1, requires_grad=True)).backward()

    guard.install()
    cudagraph_trees.cudagraphify_impl, owners = record, []
    replay = compile_fx.cudagraphify(
        abs, device_index=0, stack_traces=[], is_backward=False, is_inference=False
    )
    for _ in range(300):
        (thread := threading.Thread(target=train)).start()
        thread.join(WAIT)
    assert owners[::2] == owners[1::2] and len(set(map(id, owners))) == 300


def run_forked(name):
    read, write = os.pipe()
    if (pid := os.fork()) == 0:
        faulthandler.dump_traceback_later(2 * WAIT, exit=True)
        try:
            getattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)()
            CASES[name]()
            os.write(write, b"ok")
        except BaseException:
            os.write(write, traceback.format_exc().encode()[-8000:])
        os._exit(0)
    os.close(write)
    os.waitpid(pid, 0)
    with os.fdopen(read) as pipe:
        return pipe.read() or "the process hung or died"


if __name__ == "__main__":
    print(json.dumps({name: run_forked(name) for name in sys.argv[1:] or CASES}))
