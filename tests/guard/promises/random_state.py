import pickle
import random
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch
import torch._dynamo
import torch._inductor.compile_fx
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxlab import guard

from .helpers import WAIT, a_compile, busy_company, compiled, guards_warnings, in_thread, run_thread


def seeded_program(in_the_compile=int):
    def drawing_backend(graph, inputs):
        torch.rand(3), random.choice(range(9))
        in_the_compile()
        return graph.forward

    torch._dynamo.reset()
    torch.manual_seed(1)
    random.seed(1)
    out = compiled(lambda x: nn.functional.dropout(x) * random.random(), drawing_backend)(torch.ones(8))
    return out.tolist(), torch.rand(2).tolist(), random.random()


def case_seeded_results_are_identical_alone_and_beside_idle_threads():
    expected, awake = seeded_program(), ThreadPoolExecutor(1)
    guard.install()
    assert seeded_program() == expected
    threading.Thread(target=threading.Event().wait, args=(WAIT,), daemon=True).start()
    assert seeded_program() == expected
    assert seeded_program(lambda: awake.submit(int).result(WAIT)) == expected


def case_when_both_draw_nothing_repeats():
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


def case_the_users_own_restores_still_work():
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


def case_seeded_results_are_identical_beside_threads_that_never_draw():
    @torch.compiler.assume_constant_result
    def noise():
        return torch.randn(()).item() + random.gauss(0, 1)

    @torch.compiler.allow_in_graph
    def baked(x):
        return x * random.random()

    def drawing_compiler(graph, inputs):
        torch.ops.aten.rand.default([2]), torch.empty(2).normal_()
        return graph

    def after_aot(graph, inputs):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs), torch.rand(1)

    def observe():
        seen = [seeded_program()]
        inner = torch._dynamo.backends.common.aot_autograd(fw_compiler=drawing_compiler)
        for backend in ("aot_eager", inner, lambda graph, inputs: after_aot(graph, inputs)[0]):
            torch._dynamo.reset()
            model = nn.Sequential(nn.LazyLinear(4), nn.Dropout())
            out = compiled(
                lambda x, model=model: baked(model(x)) + noise() - noise() * random.random(), backend
            )(torch.ones(2))
            seen.append((out.tolist(), torch.rand(1).item(), random.random()))
        return seen

    expected = observe()
    guard.install()
    with busy_company():
        assert observe() == expected


def case_a_draw_beside_a_lazy_modules_own_is_not_repeated():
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


def case_pythons_generator_is_never_put_back_around_a_step_that_runs_the_users_code():
    def noise():
        sampled.append(in_thread(bound_earlier))
        drawn = random.random() + choice(range(9)) + random.gauss(0, 1)
        sampled.append(in_thread(lambda: random.random()))
        return drawn

    class Lazy(nn.LazyLinear):
        def reset_parameters(self):
            super().reset_parameters()
            noise()

    guard.install()
    bound_earlier, choice, sampled = random.random, random.choice, []
    constant, in_graph = torch.compiler.assume_constant_result(lambda: noise()), torch.compiler.allow_in_graph
    scale, model = in_graph(lambda x: x * noise()), Lazy(2)
    sampled.clear()
    random.seed(0)
    with busy_company():
        compiled(lambda x: scale(model(x)) + constant())(torch.ones(2))
    sampled.append(random.random())
    alone = random.Random(0)
    assert len(sampled) > 6 and sampled == [alone.random() for _ in sampled]
    assert type(random) is type(threading) and "random" not in vars(random._inst)


def case_with_no_thread_of_the_users_even_a_backends_python_draws_are_undone():
    def backend(graph, inputs):
        torch._inductor.async_compile.AsyncCompile.submit(int).result(WAIT)  # starts Inductor's pool
        random.random()
        return graph

    guard.install()
    torch._inductor.config.compile_threads = 2
    before = random.getstate()
    for function in (lambda x: x + 1, lambda x: x + 2):
        compiled(function, backend)(torch.ones(1))
        assert random.getstate() == before


def case_a_restore_after_a_compile_is_the_users_own():
    guard.install()
    with busy_company():
        state, first = random.getstate(), random.random()
        a_compile()
        random.setstate(state)
        assert random.random() == first


def case_a_compile_restores_a_devices_generator_as_plain_torch_does():
    """With stand-ins for CUDA. On 2.16 a CUDA graph's capture restores it through the device's module."""
    restored, preserve = [], torch._dynamo.utils.preserve_rng_state
    guard.install()
    torch.cuda.is_available, torch.cuda.get_rng_state = lambda: True, lambda *_: torch.zeros(1)
    torch.cuda.set_rng_state = lambda *_: restored.append(1)
    ways = [{}, *[{"device_type": "cuda"}] * ("device_type" in preserve.__wrapped__.__code__.co_varnames)]
    for company in (nullcontext, busy_company):
        restored.clear()
        for way in ways:
            with company(), preserve(**way):
                pass
        assert len(restored) == len(ways)


def has_kernels():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::uniform_", "BackendSelect")


def case_with_no_other_thread_no_draw_goes_through_python():
    def backend(graph, inputs):
        torch.default_generator.manual_seed(5)  # only a compile that does as plain torch does undoes this
        torch._inductor.async_compile.AsyncCompile.submit(int).result(WAIT)  # starts Inductor's pool
        return graph

    guard.install()
    torch._inductor.config.compile_threads, before = 2, torch.get_rng_state()
    for function in (lambda x: x + 1, lambda x: x + 2):
        compiled(function, backend)(torch.ones(1))
    assert threading.active_count() > 1
    assert torch.equal(torch.get_rng_state(), before) and not has_kernels()
    with busy_company():
        a_compile()
    assert has_kernels()


def case_a_thread_that_starts_during_a_lone_compile_keeps_its_draws():
    def backend(graph, inputs):
        torch.rand(3)
        draws.append(run_thread(lambda: torch.rand(()).item()))
        torch.rand(3)
        return graph

    guard.install()
    torch.manual_seed(0)
    expected, draws = [torch.rand(()).item() for _ in range(2)], []
    torch.manual_seed(0)
    compiled(lambda x: x + 1, backend)(torch.ones(1))
    assert [*draws, torch.rand(()).item()] == expected


def case_a_users_own_kernel_for_a_random_operator_stays_with_a_warning():
    library = torch.library.Library("aten", "IMPL")
    library.impl("uniform_", lambda x, *_, **__: x.fill_(0.25), "BackendSelect")
    guard.install()
    with busy_company(), guards_warnings() as said:
        a_compile()
    assert torch.rand(1).item() == 0.25 and ["has a kernel of yours" in text for text in said] == [True]


def case_python_draws_in_a_branch_or_a_backward_are_undone_beside_threads():
    @torch.compiler.allow_in_graph
    def noisy(x):
        return x * random.random()

    class NoisyBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return noisy(gradient)

    def branches(x):
        return torch.cond(x.sum() > 0, lambda x: noisy(x), lambda x: x.cos(), (x,))

    def observe():
        seen = []
        for function in (branches, lambda x: checkpoint(noisy, x, use_reentrant=False), NoisyBackward.apply):
            torch._dynamo.reset()
            random.seed(0)
            x = torch.ones(2, requires_grad=True)
            out = compiled(lambda x, function=function: function(x))(x)
            out.sum().backward()
            seen.append((out.tolist(), x.grad.tolist(), random.random()))
        return seen

    expected = observe()
    guard.install()
    with busy_company():
        assert observe() == expected, (observe(), expected)


def case_a_name_that_a_compile_imports_from_random_is_the_real_function():
    def imports_late(x):
        import late_noise

        return x + late_noise.AT_IMPORT

    folder = Path(tempfile.mkdtemp())
    (folder / "late_names.py").write_text("from random import random, seed")
    (folder / "late_noise.py").write_text("from late_names import *\nseed(1)\nAT_IMPORT = random()\n")
    sys.path.append(str(folder))
    guard.install()
    before = random.getstate()
    with busy_company():
        assert compiled(imports_late)(torch.zeros(1)) == random.Random(1).random()
    assert sys.modules["late_noise"].random is random.random and random.getstate() == before


def case_a_compile_that_a_backend_starts_sees_the_real_random_module():
    def backend(graph, inputs):
        compiled(lambda x: x * random.random() + 1, lambda inner, _: graphs.append(inner.code) or inner)(x)
        return graph

    def observe():
        torch._dynamo.reset()
        random.seed(0)
        graphs.clear()
        compiled(lambda x: x + 1, backend)(x)
        return list(graphs)

    graphs, x = [], torch.ones(1)
    expected = observe()
    guard.install()
    with busy_company():
        assert observe() == expected != []


def case_the_random_module_can_be_pickled_by_name_during_a_compile():
    """Cloudpickle does that for modules by their exact class, and otherwise goes by copyreg's table."""

    def backend(graph, inputs):
        assert type(random) is type(threading) or pickle.loads(pickle.dumps(random)) is random
        return graph

    guard.install()
    assert in_thread(compiled(lambda x: x + 1, backend), torch.ones(1)).item() == 2
