import asyncio
import copy
import functools
import gc
import queue
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import torch
import torch._dynamo
import torch._inductor.compile_fx
from torch import fx, nn

from fxlab import guard

from .helpers import WAIT, a_compile, compiled, in_thread, parked, raises
from .shared_generator import stranger


def case_traced_code_may_hand_work_to_threads():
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


def case_a_worker_is_traced_however_it_gets_its_work():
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


def case_a_bystander_may_use_the_model_that_is_being_traced():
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


def case_a_standing_worker_is_traced_by_its_calls_arguments():
    class Model(nn.Sequential):
        def forward(self, x):
            return pool.apply_async(self[0], (x,)).get(WAIT)

    pool, model = ThreadPool(1), Model(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)))
    expected = fx.symbolic_trace(model).code
    guard.install()
    assert fx.symbolic_trace(model).code == expected


def case_a_pool_that_served_the_trace_serves_others_plainly():
    guard.install()
    pool, served, leave = ThreadPoolExecutor(1), threading.Event(), threading.Event()

    class Model(nn.Sequential):
        def forward(self, x):
            out = pool.submit(self[0], x).result(WAIT)
            served.set(), leave.wait(WAIT)
            return out

    model = Model(nn.Linear(2, 2))
    trace = ThreadPoolExecutor(1).submit(fx.symbolic_trace, model)
    assert served.wait(WAIT)
    assert type(pool.submit(model[0], torch.ones(2)).result(WAIT)) is torch.Tensor
    leave.set()
    assert len(trace.result(WAIT).graph.nodes) == 3


def standing_worker(jobs, pack=lambda job: job, unpack=lambda item: item):
    """Returns a function that runs a job on a thread which takes it from `jobs`."""
    answers = queue.SimpleQueue()

    def serve():
        while True:
            answers.put(unpack(jobs.get())())

    threading.Thread(target=serve, daemon=True).start()
    return lambda job: (jobs.put(pack(job)), answers.get(timeout=WAIT))[1]


class Halved(nn.Linear):
    """Its helper is given no proxy, so nothing but the hand-over says that it works for the trace."""

    def __init__(self, hand):
        super().__init__(2, 2)
        self.hand = hand

    def forward(self, x):
        return x @ self.hand(lambda: self.weight * 0.5)


def case_a_weight_stays_a_weight_through_every_kind_of_queue_and_pool():
    class Unwrapping(queue.Queue):
        def _get(self):
            return self.queue.pop()[0]

    guard.install()
    pool = ThreadPool(2)
    hands = [
        standing_worker(queue.LifoQueue()),
        standing_worker(queue.PriorityQueue(), lambda job: (0, job), lambda item: item[1]),
        standing_worker(Unwrapping(), lambda job: [job]),
        pool.apply,
        lambda job: pool.map(lambda each: each(), [job])[0],
        lambda job: next(pool.imap_unordered(lambda each: each(), [job])),
        lambda job: asyncio.run(asyncio.to_thread(job)),
    ]
    for hand in hands:
        model, x = Halved(hand), torch.ones(2)
        traced = fx.symbolic_trace(model)
        with torch.no_grad():
            model.weight.mul_(3)
        assert torch.equal(traced(x), model(x)), traced.code


def case_a_trace_fails_if_an_unseen_helper_would_leave_a_weight_in_it_as_a_constant():
    guard.install()
    hand = standing_worker(queue.SimpleQueue())
    for is_frozen in (False, True):
        with raises(fx.proxy.TraceError, "may hold the model's weights"):
            fx.symbolic_trace(Halved(hand).requires_grad_(not is_frozen))
    assert "_tensor_constant" in fx.symbolic_trace(lambda x: x + hand(lambda: torch.ones(2))).code


def case_a_proxy_is_found_at_any_depth_and_one_that_is_hidden_fails_the_trace():
    def code(pack, unpack):
        class Head(nn.Linear):
            def forward(self, packed):
                return self.bias * 2 + unpack(packed)

        class Model(nn.Sequential):
            def forward(self, x):
                return hand(functools.partial(self[0], pack(x)))

        return fx.symbolic_trace(Model(Head(2, 2))).code

    hand = standing_worker(queue.SimpleQueue())
    deep = (lambda x: [0] * 99 + [{"a": [[[[[[(x,)]]]]]]}]), (lambda p: p[99]["a"][0][0][0][0][0][0][0])
    expected = code(*deep)
    guard.install()
    assert code(*deep) == expected
    with raises(fx.proxy.TraceError, "may hold the model's weights"):
        code(lambda x: SimpleNamespace(x=x), lambda packed: packed.x)


def case_a_worker_that_served_a_trace_does_not_keep_its_model():
    class Model(nn.Sequential):
        def forward(self, x):
            return pool.submit(self[0], x).result(WAIT)

    guard.install()
    pool, model = ThreadPoolExecutor(1), Model(nn.Linear(2, 2))
    fx.symbolic_trace(model)
    pool.submit(int).result(WAIT)
    freed = weakref.ref(model)
    del model
    gc.collect()
    assert freed() is None


def case_with_nothing_to_note_a_queue_calls_nothing_of_ours():
    called, items = set(), queue.Queue()
    guard.install()
    fx.symbolic_trace(nn.ReLU())
    a_compile()

    def listen(frame, event, _):
        called.add(frame.f_globals["__name__"].partition(".")[0])

    sys.setprofile(listen)
    items.put(0)
    items.get()
    sys.setprofile(None)
    assert "queue" in called and not called & {"fxlab", "torch"}


def case_a_queue_can_be_copied_even_during_a_trace():
    def traced(x):
        items.put(1)
        attributes.append(set(vars(items)))
        return x

    items, attributes = queue.Queue(), []
    expected = set(vars(items))
    guard.install(own_rng=True)
    items.put(0)
    fx.symbolic_trace(traced)
    twin = copy.copy(items)
    twin.queue = copy.copy(items.queue)
    assert attributes == [expected] and [twin.get(), twin.get(), items.get(), items.get()] == [0, 1, 0, 1]


def case_a_module_that_equals_everything_is_not_taken_for_part_of_the_model():
    class Metric(nn.Linear):
        """Torchmetrics answers == with a new metric, which counts as true."""

        __hash__ = nn.Linear.__hash__

        def __eq__(self, other):
            return self

    def traced(x):
        in_a_stranger(lambda: metric.weight)
        return x + torch.ones(2)

    guard.install()
    metric, in_a_stranger = Metric(2, 2), stranger()
    assert fx.symbolic_trace(traced)(torch.ones(2)).tolist() == [2, 2]


def case_a_tracer_whose_last_trace_failed_starts_afresh():
    class Model(nn.Linear):
        def forward(self, x):
            if disturbances:
                in_a_stranger(disturbances.pop())
                raise ValueError("cannot be traced")
            return x + torch.ones(2)

    guard.install()
    model, tracer, in_a_stranger = Model(2, 2), fx.Tracer(), stranger()
    disturbances = [lambda: model.weight]
    with raises(ValueError, "cannot be traced"):
        tracer.trace(model)
    assert [node.op for node in tracer.trace(model).nodes].count("get_attr") == 1


def case_a_tracers_patcher_may_patch_a_python_module():
    guard.install()
    with fx._symbolic_trace._Patcher() as patcher:
        patcher.patch_method(nn.functional, "relu", lambda x: x)
        assert nn.functional.relu(-torch.ones(1)).item() == -1
    assert nn.functional.relu(-torch.ones(1)).item() == 0
