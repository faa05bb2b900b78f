import functools
import gc
import io
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
import torch._dynamo
import torch._inductor.compile_fx
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxlab import guard

from .helpers import WAIT, compiled, guards_warnings, in_thread, raises, run_thread


def random_operators():
    """Asked of the dispatcher, and not of the guard's own list."""
    for name in torch._C._dispatch_get_all_op_names():
        schema = torch._C._get_schema(*name.partition(".")[::2])
        takes_one = any("Generator" in str(argument.type) for argument in schema.arguments)
        if (
            name.startswith("aten::")
            and takes_one
            and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        ):
            yield getattr(getattr(torch.ops.aten, schema.name[6:]), schema.overload_name or "default")


def call(operator):
    special = {"p": 0.5, "training": True, "from": 0, "to": 9, "n": 9, "num_samples": 1, "generator": None}
    values = []
    for argument in operator._schema.arguments:
        if str(argument.type) == "Tensor":
            value = torch.full((64,), -0.5 if "rrelu" in operator.name() else 0.5)
            if argument.is_out:
                wants_integers = "multinomial" in operator.name()
                value = torch.empty(
                    64
                    * (
                        "rrelu" in operator.name()
                        or "bernoulli" in operator.name()
                        or "normal" in operator.name()
                    ),
                    dtype=torch.long if wants_integers else None,
                )
            values.append((argument, value * 10 if argument.name == "count" else value))
        else:
            values.append(
                (
                    argument,
                    special.get(
                        argument.name, argument.default_value if argument.has_default_value() else 0.5
                    ),
                )
            )
    positional = [value for argument, value in values if not argument.kwarg_only]
    return operator(
        *positional, **{argument.name: value for argument, value in values if argument.kwarg_only}
    )


def case_every_cpu_operator_that_draws_uses_the_threads_generator():
    def seeded(draw):
        before = torch.manual_seed(3).get_state()
        out = draw()
        assert not torch.equal(torch.get_rng_state(), before), f"{draw} drew nothing"
        return out.tolist(), torch.get_rng_state().tolist()

    x = torch.ones(1, 2, 4, 8)
    draws = [functools.partial(call, operator) for operator in random_operators()]
    assert len(draws) >= 28
    draws += [
        lambda: torch.native_dropout(x, 0.5, True)[0],
        lambda: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        lambda: nn.LSTM(8, 8, 2, dropout=0.5)(x[0])[0],
        lambda: torch.randint_like(x, 9) + torch.randn_like(x),
        lambda: torch.distributions.Beta(x, x).sample(),
        lambda: next(iter(torch.utils.data.DataLoader(range(9), 9, shuffle=True))),
        lambda: torch.tensor(torch.utils.data.random_split(range(9), [4, 5])[0].indices),
    ]
    expected = [seeded(draw) for draw in draws]
    guard.install(own_rng=True)
    shared = torch.default_generator.get_state()
    for draw, alone in zip(draws, expected, strict=True):
        assert in_thread(seeded, draw) == alone, draw
        assert torch.equal(torch.default_generator.get_state(), shared), draw


def case_seeded_trainers_get_the_losses_that_they_get_alone():
    def train(seed, wrap, in_step=int):
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1))
        run, losses = wrap(lambda x: checkpoint(net, x, use_reentrant=False)), []
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(4):
            loss = run(torch.randn(4, 8)).square().mean()
            in_step()
            loss.backward(), optimizer.step(), optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    wraps = (lambda function: function, compiled)
    expected = [[train(seed, wrap) for seed in range(3)] for wrap in wraps]
    torch._dynamo.reset()
    guard.install(own_rng=True)
    for wrap, alone in zip(wraps, expected, strict=True):
        together, pool = threading.Barrier(3, timeout=WAIT), ThreadPoolExecutor(3)
        runs = [pool.submit(train, seed, wrap, together.wait) for seed in range(3)]
        assert [run.result(WAIT) for run in runs] == alone


def case_unseeded_threads_follow_the_main_seed_and_their_order():
    def streams(seed):
        torch.manual_seed(seed)
        return [run_thread(lambda: torch.rand(2).tolist()) for _ in range(3)] + [torch.rand(2).tolist()]

    torch.manual_seed(0)
    plain_main = torch.rand(2).tolist()
    guard.install(own_rng=True)
    first, again, other = streams(0), streams(0), streams(1)
    assert first == again and first[-1] == plain_main
    assert len({tuple(stream) for stream in first + other}) == 8


def case_an_explicit_generator_wins_and_fork_rng_is_the_callers():
    def draw():
        before = torch.get_rng_state()
        with torch.random.fork_rng():
            torch.rand(1)
        explicit = torch.poisson(torch.full((9,), 5.0), torch.Generator().manual_seed(1))
        return explicit.tolist(), torch.equal(torch.get_rng_state(), before)

    expected = draw()
    guard.install(own_rng=True)
    assert in_thread(draw) == expected


def case_a_threads_seed_reaches_only_its_current_gpu():
    """With stand-ins for CUDA."""
    seeded = []
    guard.install(own_rng=True)
    torch.cuda.manual_seed_all = lambda seed: seeded.append(("all", seed))
    torch.cuda.manual_seed = lambda seed: seeded.append(("current", seed))
    torch.manual_seed(1), in_thread(torch.manual_seed, 2)
    assert seeded == [("all", 1), ("current", 2)]


def case_threads_that_live_together_never_share_a_stream():
    def helper_of_a_seeded_worker():
        torch.manual_seed(42)
        return run_thread(lambda: (together.wait(), torch.initial_seed())[1])

    guard.install(own_rng=True)
    together, pool = threading.Barrier(3, timeout=WAIT), ThreadPoolExecutor(3)
    seeds = [job.result(WAIT) for job in [pool.submit(helper_of_a_seeded_worker) for _ in range(3)]]
    assert len(set(seeds)) == 3 and max(seeds) < 2**32


def case_a_seeded_evaluation_does_not_make_later_threads_repeat():
    def in_fork_rng():
        with torch.random.fork_rng():
            torch.manual_seed(0)

    def by_hand():
        state = torch.get_rng_state()
        torch.manual_seed(0)
        torch.set_rng_state(state)

    guard.install(own_rng=True)
    torch.manual_seed(0)
    seeds = []
    for evaluate in (in_fork_rng, in_fork_rng, by_hand, by_hand, int):
        seeds.append(run_thread(torch.initial_seed))
        evaluate()
    assert len(set(seeds)) == 5


def case_one_seed_and_checkpointing_raise_no_warning_but_a_later_seed_does():
    def checkpoints():
        for reentrant in (False, True):
            checkpoint(nn.Dropout(), x, use_reentrant=reentrant).sum().backward()
        compiled(lambda x: checkpoint(nn.functional.dropout, x, use_reentrant=False))(x).sum().backward()
        with torch.random.fork_rng():
            torch.manual_seed(1)

    guard.install(own_rng=True)
    x, unseeded, seeded = torch.ones(4, requires_grad=True), ThreadPoolExecutor(1), ThreadPoolExecutor(1)
    with guards_warnings() as said:
        torch.manual_seed(0)
        for _ in range(2):
            unseeded.submit(checkpoints).result(WAIT)
            checkpoints()
        torch.manual_seed(0)
        seeded.submit(lambda: (torch.manual_seed(1), torch.rand(1))).result(WAIT)
    assert said == []
    with guards_warnings() as said:
        for _ in range(2):
            unseeded.submit(torch.rand, 1).result(WAIT)
    assert ["does not reach a worker" in text for text in said] == [True]


def case_a_run_that_saves_and_restores_in_each_worker_resumes_exactly():
    """The recipe in docs/guard.md."""

    def train(steps, state=None):
        if state is not None:
            torch.set_rng_state(state)
        return [torch.rand(1).item() for _ in range(steps)], torch.get_rng_state()

    def run(steps, states):
        runs = [run_thread(functools.partial(train, steps, state)) for state in states]
        file = io.BytesIO()
        torch.save([state for _, state in runs], file)
        return [draws for draws, _ in runs], torch.load(io.BytesIO(file.getvalue()))

    guard.install(own_rng=True)
    with guards_warnings() as said:
        torch.manual_seed(0)
        whole, _ = run(4, [None, None])
        torch.manual_seed(0)
        first, states = run(2, [None, None])
        torch.set_rng_state(torch.get_rng_state())  # the main thread resumes too
        second, _ = run(2, states)
    assert [a + b for a, b in zip(first, second, strict=True)] == whole and said == []


def case_a_chain_of_threads_keeps_none_of_the_earlier_generators():
    def beat(count):
        generators.append(weakref.ref(threading.current_thread()._guard_own))
        threading.Timer(0, beat, (count - 1,)).start() if count else done.set()

    guard.install(own_rng=True)
    generators, done = [], threading.Event()
    threading.Timer(0, beat, (50,)).start()
    assert done.wait(WAIT)
    gc.collect()
    assert sum(generator() is not None for generator in generators) < 10


def case_a_child_that_a_worker_forks_goes_on_with_that_workers_generator():
    def fork():
        torch.manual_seed(5)
        if (child := os.fork()) == 0:
            signal.alarm(WAIT)
            os._exit(torch.initial_seed())
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    guard.install(own_rng=True)
    torch.manual_seed(1)
    assert in_thread(fork) == 5


def case_starting_a_thread_twice_does_not_replace_its_generator():
    def work():
        torch.manual_seed(5)
        with raises(RuntimeError, "started once"):
            threading.current_thread().start()
        return torch.initial_seed()

    guard.install(own_rng=True)
    assert in_thread(work) == 5
