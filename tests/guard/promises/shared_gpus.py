"""With stand-ins: CPU generators replace CUDA's, and a PrivateUse1 backend gives a device thread."""

import functools
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils import checkpoint
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from fxlab import guard
from fxlab.experiment.schedules.race_free import stand_in_for_gpus

from .helpers import WAIT, a_compile, raises, run_thread
from .random_state import has_kernels
from .shared_generator import draw, stream

current = threading.local()


def two_gpus():
    return stand_in_for_gpus(2, lambda: getattr(current, "gpu", 0))


def gpu_dropout(x, gpu=0):
    return x * torch.rand(4, generator=torch.cuda.default_generators[gpu])


def step(block, is_reentrant, gpu=0):
    """Return whether the gradient of a checkpointed `block` is right."""
    current.gpu, x = gpu, torch.ones(4, requires_grad=True)
    y = checkpoint.checkpoint(block, x, use_reentrant=is_reentrant)
    y.sum().backward()
    return torch.equal(x.grad, y)


def with_a_visit(action, in_pass, draws=True):
    """Return a block that lets another thread do an `action` during one of its two passes."""
    passes = itertools.count()

    def block(x):
        if next(passes) == in_pass:
            run_thread(action)
        return gpu_dropout(x) if draws else x * torch.full((4,), 2.0)

    return block


def case_a_workers_seed_reaches_every_gpu():
    guard.install()
    gpus = two_gpus()
    ThreadPoolExecutor(1).submit(torch.manual_seed, 1).result(WAIT)
    run_thread(lambda: torch.manual_seed(2))
    assert [generator.initial_seed() for generator in gpus] == [2, 2]


def case_a_sure_race_on_a_gpu_raises_unless_the_block_draws_nothing():
    seeds = itertools.count(1)
    races = [
        lambda: torch.manual_seed(next(seeds)),
        lambda: torch.cuda.manual_seed(next(seeds)),
        lambda: torch.cuda.set_rng_state(torch.Generator().manual_seed(next(seeds)).get_state()),
        lambda: checkpoint.checkpoint(gpu_dropout, torch.ones(4, requires_grad=True), use_reentrant=False),
    ]
    two_gpus()
    trials = list(itertools.product(races, (0, 1), (False, True)))
    assert not any(step(with_a_visit(race, in_pass), form) for race, in_pass, form in trials)
    guard.install()
    for race, in_pass, form in trials:
        with raises(RuntimeError, "Give each thread a GPU of its own"):
            step(with_a_visit(race, in_pass), form)
        assert step(with_a_visit(race, in_pass, draws=False), form)


def case_nothing_raises_on_a_gpu_without_a_race():
    def evaluate(mode, is_reentrant):
        with mode():
            checkpoint.checkpoint(torch.sin, torch.ones(4, requires_grad=True), use_reentrant=is_reentrant)

    def forward(is_reentrant):
        x = torch.ones(4, requires_grad=True)
        return x, checkpoint.checkpoint(gpu_dropout, x, use_reentrant=is_reentrant)

    guard.install()
    two_gpus()
    for form, in_pass in itertools.product((False, True), (0, 1)):
        harmless = [
            functools.partial(evaluate, torch.no_grad, form),
            functools.partial(evaluate, torch.inference_mode, form),
            functools.partial(step, functools.partial(gpu_dropout, gpu=1), form, gpu=1),
            lambda: torch.cuda.set_rng_state(torch.cuda.get_rng_state()),
        ]
        assert all(step(with_a_visit(action, in_pass), form) for action in harmless)
        # As nn.DataParallel does: a new thread for each forward pass, and then one backward pass for all.
        passes = [run_thread(functools.partial(forward, form)) for _ in range(2)]
        sum(y.sum() for _, y in passes).backward()
        assert all(torch.equal(x.grad, y) for x, y in passes)
        assert step(lambda x: checkpoint.checkpoint(gpu_dropout, gpu_dropout(x), use_reentrant=False), form)


def case_a_compile_inside_a_block_undoes_its_own_draws_on_the_gpu():
    def backend(graph, inputs):
        torch.rand(8, generator=gpus[0])
        return graph

    guard.install()
    gpus, idle = two_gpus(), ThreadPoolExecutor(1)
    idle.submit(int).result(WAIT)
    # Only dynamo's save and restore are to believe that there is a GPU.
    torch.cuda.is_available = lambda: "convert_frame" in sys._getframe(1).f_code.co_filename
    fast = torch.compile(lambda x: x + 0, backend=backend)
    assert step(lambda x: gpu_dropout(fast(x)), is_reentrant=False)


def on_the_device_thread(action):
    """Run action() in a backward pass, on the thread that autograd keeps for a device."""

    class Outer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return on_device()

        @staticmethod
        def backward(ctx, gradient):
            threads.append(threading.current_thread())
            results.append(action())
            return None

    def on_device():
        return torch._C._acc.create_empty_tensor((1,), torch.float32)

    threads, results = [], []
    Outer.apply(on_device().requires_grad_()).backward(on_device())
    assert isinstance(threads[0], threading._DummyThread)
    return results[0]


def case_the_device_thread_is_not_another_thread():
    def recompute():
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            torch.set_rng_state(saved)
            return draw()

    def work(seed):
        torch.manual_seed(seed)
        in_step.wait()
        return [draw(), on_the_device_thread(draw), draw()]

    _setup_privateuseone_for_python_backend("standin")
    guard.install()
    torch.manual_seed(0)
    saved = torch.get_rng_state()
    assert draw() == on_the_device_thread(recompute)
    a_compile()
    assert not has_kernels()
    in_step = threading.Barrier(2, timeout=WAIT)
    guard.install(own_rng=True)
    assert list(ThreadPoolExecutor(2).map(work, (1, 2))) == [stream(1, 3), stream(2, 3)]


def case_a_seed_on_the_device_thread_reaches_the_gpu_that_the_forward_pass_seeded():
    """A reversible layer seeds in both passes, and the two threads have different current devices."""

    def seed_and_draw(gpu):
        current.gpu = gpu
        torch.manual_seed(5)
        return gpu_dropout(torch.ones(4), gpu=1).tolist()

    _setup_privateuseone_for_python_backend("standin")
    guard.install()
    two_gpus()
    first, again = run_thread(lambda: (seed_and_draw(0), on_the_device_thread(lambda: seed_and_draw(1))))
    assert first == again
