"""With stand-ins: CPU generators replace CUDA's, and a PrivateUse1 backend gives a device thread."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils import checkpoint
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from fxlab import guard

from .helpers import WAIT, a_compile, raises, run_thread
from .random_state import has_kernels
from .shared_generator import draw, stream

current = threading.local()


def two_gpus():
    cuda = torch.cuda
    cuda.default_generators = (torch.Generator(), torch.Generator())
    for module in (cuda, cuda.random):
        module.is_initialized, module._lazy_init = (lambda: True), int
        module.current_device, module.device_count = (lambda: getattr(current, "gpu", 0)), (lambda: 2)
        module._lazy_call = lambda call, **_: call()
    cuda._initialized, cuda.device = True, lambda gpu: contextlib.nullcontext()
    # Torch's checkpoint is told that its inputs are on the thread's GPU.
    checkpoint._infer_device_type = lambda *_: "cuda"
    checkpoint.get_device_states = lambda *_: ([cuda.current_device()], [cuda.get_rng_state()])
    return cuda.default_generators


def case_a_workers_seed_spares_the_gpu_of_another_that_has_seeded():
    def seed_on(gpu, seed):
        current.gpu = gpu
        torch.manual_seed(seed)
        return [generator.initial_seed() for generator in gpus]

    def first_worker():
        return seed_on(0, 1), second.submit(seed_on, 1, 2).result(WAIT)

    guard.install()
    gpus, second = two_gpus(), ThreadPoolExecutor(1)
    assert run_thread(first_worker) == ([1, 1], [1, 2])
    assert run_thread(lambda: seed_on(1, 3)) == [3, 3]  # the others have ended
    assert seed_on(0, 4) == [4, 4]


def case_checkpoints_that_overlap_on_one_gpu_raise_if_its_generator_moves():
    def forward(gpu, draws, is_reentrant):
        def block(x):
            return x * (torch.rand(4, generator=gpus[gpu]) if draws else torch.full((4,), 2.0))

        current.gpu, x = gpu, torch.ones(4, requires_grad=True)
        return x, checkpoint.checkpoint(block, x, use_reentrant=is_reentrant)

    def backward(x, y):
        y.sum().backward()
        assert torch.equal(x.grad, y)

    def on(thread, function, *args):
        return threads[thread].submit(function, *args).result(WAIT)

    def overlap(second_gpu, draws):
        passes = [on(0, forward, 0, draws, is_reentrant), on(1, forward, second_gpu, draws, is_reentrant)]
        for thread in (0, 1):
            on(thread, backward, *passes[thread])

    guard.install()
    gpus, threads = two_gpus(), [ThreadPoolExecutor(1) for _ in range(2)]
    for is_reentrant in (False, True):
        overlap(second_gpu=1, draws=True)
        overlap(second_gpu=0, draws=False)
        for thread in (0, 1):  # whole steps in turn, with the backward pass on yet another thread
            backward(*on(thread, forward, 0, True, is_reentrant))
    for is_reentrant in (False, True):  # noqa: B007 - overlap() reads it
        with raises(RuntimeError, "Give each thread a GPU of its own"):
            overlap(second_gpu=0, draws=True)


def case_what_a_compile_throws_away_is_not_drawn_from_the_gpus_own_stream():
    def backend(graph, inputs):
        torch.randn = lambda *args, **kwargs: (seeds.append(gpus[0].initial_seed()), torch.ones(1))[1]
        testing.rand_strided((1,), (1,))
        return graph

    from torch._dynamo import testing

    guard.install()
    gpus, seeds, idle = two_gpus(), [], ThreadPoolExecutor(1)
    idle.submit(int).result(WAIT)
    before = gpus[0].manual_seed(7).get_state()
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert len(seeds) == 1 and seeds != [7] and torch.equal(gpus[0].get_state(), before)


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
    for own_rng in (False, True):
        guard.install(own_rng=own_rng)
        assert list(ThreadPoolExecutor(2).map(work, (1, 2))) == [stream(1, 3), stream(2, 3)]
