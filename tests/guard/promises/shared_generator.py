import contextlib
import copy
import functools
import gc
import itertools
import queue
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import torch
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from fxlab import guard
from fxlab.guard import replays

from .helpers import WAIT, compiled, raises, run_thread

_turns = itertools.count()


def draw():
    return torch.rand((), dtype=torch.float64).item()


def stream(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand((), dtype=torch.float64, generator=generator).item() for _ in range(count)]


def serving(jobs):
    """Returns a function that runs a job on a standing thread, which takes it from `jobs`."""
    answers = queue.SimpleQueue()

    def serve():
        while True:
            answers.put(jobs.get()())

    threading.Thread(target=serve, daemon=True).start()
    return lambda job: (jobs.put(job), answers.get(timeout=WAIT))[1]


def unevenly():
    """A thread that drew as much in both passes would leave even plain torch right."""
    return torch.rand(1 + next(_turns) % 7)


def stranger():
    """The guard cannot see into a SimpleQueue, so this is an unrelated thread that acts exactly on cue."""
    return serving(queue.SimpleQueue())


def by_hand(keep=lambda state: state, forks=False, by_seed=False):
    """A checkpoint as DeepSpeed, RevNets or Reformer write it, for a block that only scales its input."""

    class Checkpoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, block, x):
            ctx.block = block
            if by_seed:
                torch.manual_seed(seed := torch.randint(2**40, ()).item())
            ctx.state = seed if by_seed else keep(torch.get_rng_state())
            return block(x)

        @staticmethod
        def backward(ctx, gradient):
            with contextlib.ExitStack() as stack:
                if forks:
                    stack.enter_context(torch.random.fork_rng(devices=[]))
                else:
                    stack.callback(torch.set_rng_state, keep(torch.get_rng_state()))
                (torch.manual_seed if by_seed else torch.set_rng_state)(ctx.state)
                return None, ctx.block(gradient)

    return Checkpoint.apply


FORMS = [
    functools.partial(checkpoint, use_reentrant=True),
    functools.partial(checkpoint, use_reentrant=False),
    by_hand(),
    by_hand(forks=True),
    by_hand(keep=copy.deepcopy),
    by_hand(keep=torch.clone, forks=True),
    by_hand(by_seed=True),
]


def is_right(form, block, before_backward=int):
    """With ones going in, the gradient of a block that only scales is its output."""
    x = torch.ones(64, requires_grad=True)
    y = form(block, x)
    before_backward()
    y.sum().backward()
    return torch.allclose(x.grad, y)


def random_block(chance, hands, meanwhile, depth=2):
    """Dropouts, seeds, forks, helpers and checkpoints, nested at random. meanwhile() runs between any two."""
    kinds = ["dropout"] * 2 + ["seed"] + ["fork", "checkpoint", "helper"] * bool(depth)
    steps = []
    for kind in chance.choices(kinds, k=chance.randint(1, 3)):
        inner = (
            random_block(chance, hands, meanwhile, depth - 1 if kind in ("fork", "checkpoint") else 0)
            if depth
            else None
        )
        steps.append((kind, inner, chance.choice(FORMS[:4]), chance.choice(hands), chance.randrange(2)))

    def scale(x):
        meanwhile()
        return dropout(x, 0.1)

    def block(x):
        for kind, inner, form, hand, seed in steps:
            meanwhile()
            if kind == "seed":
                torch.manual_seed(seed)
            elif kind == "fork":
                with torch.random.fork_rng(devices=[]):
                    x = inner(x)
            elif kind == "checkpoint":
                x = form(inner, x)
            elif kind == "helper":
                x = x * hand(lambda: scale(scale(torch.ones(64))))
            else:
                x = scale(x)
        return scale(x)

    return block


def helpers():
    pool, older_pool = ThreadPoolExecutor(1), ThreadPool(1)
    return [lambda job: pool.submit(job).result(WAIT), older_pool.apply, serving(queue.Queue()), run_thread]


def case_random_blocks_get_right_gradients_whatever_a_stranger_does_meanwhile():
    def seeded_in_a_fork():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1), draw()

    def meanwhile():
        if chance.random() < 0.4:
            other(chance.choice([draw, draw, seeded_in_a_fork, lambda: torch.manual_seed(next(seeds))]))

    def wrong_ones():
        chance.seed(0)
        trials = [(FORMS[number % 4], random_block(chance, hands, meanwhile)) for number in range(120)]
        return [number for number, trial in enumerate(trials) if not is_right(*trial, meanwhile)]

    chance, seeds, other = random.Random(), itertools.count(9), stranger()
    hands = helpers()
    assert len(wrong_ones()) > 60
    guard.install()
    hands = helpers()
    assert wrong_ones() == []
    assert run_thread(wrong_ones) == []
    assert run_thread(lambda: (torch.manual_seed(3), wrong_ones())[1]) == []


def case_random_programs_with_no_race_get_plain_torchs_numbers():
    def step(chance, hands, seen):
        x = torch.ones(64, requires_grad=True)
        y = chance.choice(FORMS)(random_block(chance, hands, int), x)
        seen.append(chance.choice(hands)(draw))
        if chance.random() < 0.5:
            y.sum().backward(retain_graph=True)
        chance.choice([*hands[:2], lambda job: job()])(y.sum().backward)
        seen += [x.grad.tolist(), draw()]

    def program(seed):
        chance, seen = random.Random(seed), []
        torch.manual_seed(seed)
        for _ in range(3):
            with torch.random.fork_rng(devices=[], enabled=chance.random() < 0.3):
                step(chance, hands, seen)
        return seen, torch.get_rng_state().tolist()

    def programs():
        return [
            program(seed) if seed % 2 else run_thread(lambda seed=seed: program(seed)) for seed in range(50)
        ]

    # A backward pass that runs on a pool cannot hand work to that same pool's only thread.
    pools = ThreadPoolExecutor(8), ThreadPoolExecutor(8)
    hands = [lambda job, pool=pool: pool.submit(job).result(WAIT) for pool in pools] + [run_thread]
    expected = programs()
    guard.install()
    assert [seed for seed, got in enumerate(programs()) if got != expected[seed]] == []


def case_every_form_replays_and_no_draw_repeats():
    def block(x):
        for _ in range(2):
            seen.extend(other(draw) for _ in range(next(counts)))
            x = dropout(x, 0.2)
        return x

    other, seen, counts = stranger(), [], itertools.cycle([1, 2, 3])
    assert not any(is_right(form, block) for form in FORMS)
    guard.install()
    seen.clear()
    for form in FORMS * 2:
        assert is_right(form, block) and run_thread(functools.partial(is_right, form, block))
        seen.append(draw())
    assert len(set(seen)) == len(seen)


def case_a_second_or_a_double_backward_replays_again():
    def block(x):
        other(unevenly)
        return dropout(x, 0.5).square()

    guard.install()
    other, x = stranger(), torch.ones(64, requires_grad=True)
    y = checkpoint(block, x, use_reentrant=False)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert torch.equal(gradient, 2 * y)
    assert torch.equal(torch.autograd.grad(gradient.sum(), x)[0], 2 * y)


def case_a_compiled_block_replays_beside_a_stranger():
    def block(x):
        other(unevenly)
        return inner(x)

    guard.install()
    other = stranger()
    inner = compiled(lambda x: checkpoint(dropout, dropout(x, 0.2), 0.2, use_reentrant=False))
    assert all(is_right(form, block, lambda: other(draw)) for form in FORMS[:2] * 2)


def case_two_threads_that_save_the_same_state_each_replay_their_own_copy():
    def train(is_first):
        def block(x):
            if not torch._C._is_fwd_grad_enabled() and not passes:
                in_step.wait()  # both have saved
                if not is_first:
                    in_step.wait()
                x = dropout(x)
                if is_first:
                    in_step.wait()
                passes.append(x)
                return x
            return dropout(x)

        passes = []
        return is_right(by_hand(keep=torch.clone), block, in_step.wait)

    guard.install()
    in_step = threading.Barrier(2, timeout=WAIT)
    assert list(ThreadPoolExecutor(2).map(train, (True, False))) == [True, True]


def case_a_prefetcher_that_starts_in_the_first_forward_pass_is_not_part_of_it():
    def block(x):
        x = dropout(x, 0.2)
        if not others:
            others.append(stranger())
        others[0](unevenly)
        return dropout(x, 0.2)

    guard.install()
    others = []
    assert is_right(FORMS[1], block) and is_right(FORMS[1], block)


def case_a_recompute_that_fails_leaves_the_generator_in_working_order():
    class Failing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.state = torch.get_rng_state()
            return x * draw()

        @staticmethod
        def backward(ctx, gradient):
            torch.set_rng_state(ctx.state)
            raise MemoryError("out of memory")

    guard.install()
    other = stranger()
    torch.manual_seed(0)
    with raises(MemoryError, "out of memory"):
        Failing.apply(torch.ones((), requires_grad=True)).backward()
    assert [draw(), other(draw), draw()] == stream(0, 3)


def case_a_replay_that_cannot_be_right_raises():
    def long_block(x):
        for _ in range(30):
            other(draw)
            x = dropout(x, 0.01)
        return x

    def twice_from_one_seed(form):
        def forward(_, x):
            outputs = []
            for block in (long_block, dropout):
                torch.manual_seed(0)
                outputs.append(form(block, x))
            return sum(outputs)

        return forward

    def saving_outside_the_function(block, x):
        state = torch.get_rng_state().clone()
        x, hook = x.clone(), lambda gradient: (torch.set_rng_state(state), block(gradient))[1]
        x.register_hook(hook)
        return x + block(x.detach()) - x.detach()

    guard.install()
    other = stranger()
    assert is_right(twice_from_one_seed(by_hand(keep=torch.clone)), None)
    with raises(RuntimeError, "saved or seeded more than once"):
        is_right(twice_from_one_seed(saving_outside_the_function), None)
    replays.GAPS_AFTER_A_SAVE = 20
    with raises(RuntimeError, "memory limit"):
        is_right(FORMS[1], long_block)
    assert is_right(FORMS[1], dropout, lambda: long_block(torch.ones(1)))  # the limit comes after this block
    replays.GAPS_AFTER_A_SAVE, replays.REMEMBERED = 4096, 5
    replays._gaps.clear()
    with raises(RuntimeError, "memory limit"):
        is_right(FORMS[1], long_block)


def case_a_state_that_is_kept_for_resuming_stops_costing_memory():
    guard.install()
    other, replays.GAPS_AFTER_A_SAVE = stranger(), 50
    kept = torch.get_rng_state()
    first = [(other(draw), draw()) for _ in range(200)]
    assert len(replays._gaps) == 50
    torch.set_rng_state(kept)
    assert (other(draw), draw()) == first[0]


def case_a_seed_in_a_backward_hook_is_just_a_seed():
    guard.install()
    other, noise, x = stranger(), [], torch.ones((), requires_grad=True)
    torch.get_rng_state()
    torch.manual_seed(42), other(draw), draw()
    x.register_hook(lambda _: noise.append((torch.manual_seed(42), draw())[1]))
    x.sin().backward()
    assert [*noise, other(draw), draw()] == stream(42, 3)


def case_seeded_workers_keep_their_streams_in_any_pool_and_through_their_helpers():
    def work(seed):
        torch.manual_seed(seed)
        in_step.wait()
        drawn = [draw(), run_thread(draw), pool.submit(draw).result(WAIT)]
        with one_at_a_time:
            drawn.append(engine(draw))
        in_step.wait()
        return [*drawn, draw()], torch.initial_seed()

    def leave_a_streamer(seed):
        torch.manual_seed(seed)
        return pool.submit(lambda: (all_have_returned.wait(WAIT), draw())[1])

    guard.install()
    in_step, one_at_a_time = threading.Barrier(3, timeout=WAIT), threading.Lock()
    pool, engine, all_have_returned = ThreadPoolExecutor(3), serving(queue.Queue()), threading.Event()
    expected = [(stream(seed, 5), seed) for seed in range(3)]
    assert list(ThreadPoolExecutor(3).map(work, range(3))) == expected
    assert ThreadPool(3).map(work, range(3), chunksize=1) == expected
    streamers = list(ThreadPoolExecutor(1).map(leave_a_streamer, range(3)))
    all_have_returned.set()
    assert [streamer.result(WAIT) for streamer in streamers] == [stream(seed, 1)[0] for seed in range(3)]


def case_a_chain_of_seeded_tasks_keeps_none_of_the_earlier_ones():
    def task(number):
        torch.manual_seed(number)
        claims.add(guard.streams.my_claim())
        may_go.wait(WAIT)
        pool.submit(task, number - 1) if number else done.set()

    guard.install()
    pool, claims, may_go, done = (
        ThreadPoolExecutor(1),
        weakref.WeakSet(),
        threading.Event(),
        threading.Event(),
    )
    pool.submit(task, 100)
    may_go.set()
    assert done.wait(WAIT)
    gc.collect()
    assert len(claims) < 5


def case_an_abandoned_queue_is_freed_at_once():
    guard.install()
    run_thread(lambda: torch.manual_seed(0))
    gc.disable()
    batches, batch = queue.Queue(), torch.ones(1)
    batches.put(batch)
    freed = weakref.ref(batch)
    del batches, batch
    assert freed() is None


def case_skipping_the_patch_brings_back_torchs_behaviour():
    guard.install(skip=["shared_generator"])
    other = stranger()
    assert not is_right(FORMS[1], lambda x: (other(unevenly), dropout(x))[1])
