import contextlib
import copy
import functools
import gc
import io
import itertools
import logging
import os
import pickle
import queue
import random
import signal
import sys
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import torch
from torch.distributed._composable import checkpoint as composable
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from fxlab import guard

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
    """An unrelated thread that acts exactly on cue."""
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


def as_composable(block, x):
    class Block(torch.nn.Module):
        def forward(self, x):
            return block(x)

    return composable(Block())(x)


FORMS = [
    functools.partial(checkpoint, use_reentrant=True),
    functools.partial(checkpoint, use_reentrant=False),
    by_hand(),
    by_hand(forks=True),
    as_composable,
]
# These replay from a copy of the state or from a seed, so the guard leaves them as they are on plain torch.
LEFT_ALONE = [by_hand(keep=copy.deepcopy), by_hand(keep=torch.clone, forks=True), by_hand(by_seed=True)]


def is_right(form, block, before_backward=int):
    """With ones going in, the gradient of a block that only scales is its output."""
    x = torch.ones(64, requires_grad=True)
    y = form(block, x)
    before_backward()
    y.sum().backward()
    return torch.allclose(x.grad, y)


def random_block(chance, hands, meanwhile, depth=2):
    """Dropouts, seeds, forks, helpers and checkpoints, nested at random. meanwhile() runs between any two."""
    kinds = ["dropout"] * 2 + ["seed"] + (["fork", "checkpoint"] + ["helper"] * bool(hands)) * bool(depth)
    steps = []
    for kind in chance.choices(kinds, k=chance.randint(1, 3)):
        inner = (
            random_block(chance, hands, meanwhile, depth - 1 if kind in ("fork", "checkpoint") else 0)
            if depth
            else None
        )
        steps.append(
            (kind, inner, chance.choice(FORMS[:4]), hands and chance.choice(hands), chance.randrange(2))
        )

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
    queues = [serving(queue.Queue()), serving(queue.SimpleQueue())]
    return [lambda job: pool.submit(job).result(WAIT), older_pool.apply, run_thread, *queues]


def case_random_blocks_get_right_gradients_whatever_a_stranger_does_meanwhile():
    def seeded_in_a_fork():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1), draw()

    def meanwhile():
        if chance.random() < 0.4:
            other(chance.choice([draw, draw, seeded_in_a_fork, lambda: torch.manual_seed(next(seeds))]))

    def wrong_ones():
        chance.seed(0)
        trials = [(FORMS[number % 4], random_block(chance, [], meanwhile)) for number in range(120)]
        return [number for number, trial in enumerate(trials) if not is_right(*trial, meanwhile)]

    chance, seeds, other = random.Random(), itertools.count(9), stranger()
    assert len(wrong_ones()) > 60
    guard.install()
    assert wrong_ones() == []
    assert run_thread(wrong_ones) == []
    assert run_thread(lambda: (torch.manual_seed(3), wrong_ones())[1]) == []


def case_random_programs_with_no_race_get_plain_torchs_numbers():
    def step(chance, hands, seen):
        x = torch.ones(64, requires_grad=True)
        y = chance.choice(FORMS[:4] + LEFT_ALONE)(random_block(chance, hands, int), x)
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


def case_every_form_replays():
    def block(x):
        for _ in range(2):
            other(unevenly)
            x = dropout(x, 0.2)
        return x

    other = stranger()
    assert not any(is_right(form, block) for form in FORMS)
    guard.install()
    for form in FORMS * 2:
        assert is_right(form, block) and run_thread(functools.partial(is_right, form, block))
    guard.install(own_rng=True)
    assert all(is_right(form, block) for form in FORMS + LEFT_ALONE)


def case_a_stack_of_hand_written_checkpoints_replays_each_its_own_draws():
    class Unsaved(torch.autograd.Function):
        """It draws too, straight after the checkpoint before it, but keeps its noise."""

        @staticmethod
        def forward(ctx, x):
            ctx.noise = torch.rand(64)
            return x * ctx.noise

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.noise

    def block(x):
        other(unevenly)
        return dropout(dropout(x, 0.1), 0.1)

    guard.install()
    other, form = stranger(), by_hand()
    assert is_right(lambda _, x: form(block, form(block, Unsaved.apply(form(block, x)))), None)


def case_a_helper_may_draw_for_a_block_however_it_gets_its_work():
    def observe():
        seen = []
        for form, hand, own_draws in itertools.product(
            FORMS, helpers(), ("", "before", "after", "before after")
        ):

            def block(x, hand=hand, own_draws=own_draws):
                x = dropout(x, 0.2) if "before" in own_draws else x
                x = x * hand(lambda: torch.rand(64))
                return dropout(x, 0.2) if "after" in own_draws else x

            torch.manual_seed(0)
            seen.append((is_right(form, block), draw()))
        return seen

    expected = observe()
    guard.install()
    assert observe() == expected and all(right for right, _ in expected)


def case_a_block_that_draws_on_other_threads_in_its_two_passes_raises():
    def block(x):
        is_handed_over = next(passes) == helped_pass
        return dropout(x * (other(lambda: torch.rand(64)) if is_handed_over else torch.rand(64)))

    guard.install()
    other = stranger()
    for form, helped_pass in itertools.product(FORMS, (0, 1)):  # noqa: B007 - block() reads it
        passes = itertools.count()
        with raises(RuntimeError, "made other draws in its recompute"):
            is_right(form, block)


def case_a_recompute_that_stops_early_leaves_a_helpers_draw_to_torch():
    def adds_noise_last(x):
        return dropout(x).tanh() + other(lambda: torch.rand(64)) + torch.rand(64)

    def observe():
        torch.manual_seed(0)
        x = torch.ones(64, requires_grad=True)
        FORMS[1](adds_noise_last, x).sum().backward()
        return x.grad.tolist(), is_right(FORMS[1], lambda x: x * other(lambda: torch.rand(64))), draw()

    other = stranger()
    expected = observe()
    guard.install()
    assert observe() == expected


def case_a_block_may_move_the_generator_in_its_first_pass_only_or_past_the_hooks():
    def lazy_table(seed):
        table = []

        def block(x):
            if not table:
                with torch.random.fork_rng(devices=[]):
                    seed(7)
                    table.append(torch.rand(64))
            return dropout(x * table[0])

        return block

    def from_a_copy(x):
        return dropout(x * torch.rand(64, generator=torch.default_generator.clone_state()))

    def seeds_directly(x):
        torch.default_generator.manual_seed(3)
        return dropout(x)

    guard.install()
    stranger()  # it never draws
    for form in FORMS:
        lazy = [lazy_table(torch.manual_seed), lazy_table(torch.default_generator.manual_seed)]
        assert all(is_right(form, block) for block in (*lazy, from_a_copy, seeds_directly))


def case_the_graph_still_holds_the_users_own_function():
    guard.install()
    stranger()
    module = torch.nn.Dropout()
    assert FORMS[0](module, torch.ones(4, requires_grad=True)).grad_fn.run_function is module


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


def case_a_thread_that_starts_between_the_passes_is_seen():
    def block(x):
        for other in others:
            other(unevenly)
        return dropout(dropout(x, 0.2), 0.2)

    guard.install()
    others = []
    assert is_right(FORMS[1], block, lambda: others.append(stranger()))


def case_blocks_from_before_the_first_thread_each_replay_their_own_draws():
    def draws_between_two_recomputes(gradient):
        others[0](draw)

    def seeds_directly(x):
        torch.default_generator.manual_seed(7)
        return dropout(x, 0.2)

    def three_blocks(_, x):
        x = FORMS[2](dropout, FORMS[2](seeds_directly, FORMS[2](dropout, x)))
        x.register_hook(draws_between_two_recomputes)
        return FORMS[2](lambda x: dropout(x, 0.1), x)

    guard.install()
    others = []
    assert is_right(three_blocks, None, lambda: others.append(stranger()))


def case_a_block_may_fork_the_generator_and_then_start_its_helper():
    def block(x):
        with torch.random.fork_rng(devices=[]):
            x = dropout(x, 0.2)
        return dropout(x * pool.submit(torch.rand, 64).result(WAIT), 0.2)

    guard.install()
    pool = ThreadPoolExecutor(1)
    assert is_right(FORMS[1], block)


def case_forward_passes_with_no_backward_do_not_pile_up():
    guard.install()
    other, x = stranger(), torch.ones(4, requires_grad=True)
    tracemalloc.start()
    for _ in range(300):
        other(draw)
        y = FORMS[2](dropout, x)
    assert y.grad_fn and tracemalloc.get_traced_memory()[0] < 500_000  # 300 states take 1,500,000 bytes


def case_a_draw_that_no_kernel_saw_does_not_spoil_a_gradient():
    """So it is for a draw that is under way when the kernels are registered, in a process's first step."""

    def block(x):
        x = dropout(x, 0.2)
        moved = torch.default_generator.clone_state()
        torch.rand(1 + next(_turns) % 7, generator=moved)
        other(lambda: torch.default_generator.set_state(moved.get_state()))
        return dropout(x, 0.2)

    guard.install()
    other = stranger()
    assert all(is_right(form, block) for form in FORMS)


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


def case_no_number_of_interruptions_is_too_many():
    def block(x):
        scale = torch.ones(())
        for _ in range(9000):
            other(draw)
            scale += 1e-4 * torch.rand(())
        return x * scale

    guard.install()
    other = stranger()
    assert is_right(FORMS[0], block)


def case_memory_needs_no_collector_and_does_not_grow_with_draws():
    def steps(count):
        for number in range(count):
            x = torch.ones(64, requires_grad=True)
            y = FORMS[number % 4](lambda x: FORMS[2](dropout, dropout(x)), x)
            other(draw)
            if number % 3:
                y.sum().backward()

    def many_draws(x):
        for _ in range(20_000):
            torch.rand(1)
        return dropout(x)

    guard.install()
    other = stranger()
    steps(24)
    gc.disable()
    tracemalloc.start()
    steps(240)
    assert is_right(FORMS[0], many_draws) and is_right(FORMS[1], many_draws)
    left, peak = tracemalloc.get_traced_memory()
    assert left < 300_000 and peak < 600_000, (left, peak)  # one state takes 5,056 bytes


def case_a_saved_state_is_still_a_plain_tensor():
    guard.install()
    stranger()
    state = FORMS[0](dropout, torch.ones(4, requires_grad=True)).grad_fn.fwd_cpu_state
    torch.save(state, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(loaded, state) and torch.equal(copy.deepcopy(state), pickle.loads(pickle.dumps(state)))


def case_compiled_autograd_may_trace_a_backward_that_restores():
    def observe():
        torch._dynamo.reset()
        torch.manual_seed(0)
        graphs = []
        compiler = torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph.forward)
        x = torch.ones(8, requires_grad=True)
        y = FORMS[3](lambda x: x * torch.rand(8), x) + FORMS[1](lambda x: x * torch.rand(8), x)
        with torch._dynamo.compiled_autograd._enable(compiler):
            y.sum().backward()
        return torch.allclose(x.grad, y), graphs, draw()

    stranger()
    expected = observe()
    guard.install()
    assert observe() == expected and expected[0]


def case_a_signal_handler_may_wait_for_a_thread_that_draws():
    """The signal comes in the middle of a block's draw, while other threads are being kept waiting."""

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == "before_draw":
            sys.setprofile(None)
            os.kill(os.getpid(), signal.SIGTERM)

    def block(x):
        sys.setprofile(interrupt)
        return dropout(x)

    guard.install()
    other, handled = stranger(), []
    signal.signal(signal.SIGTERM, lambda *_: handled.append([other(unevenly) for _ in range(100)]))
    assert is_right(FORMS[1], block) and len(handled) == 2 and guard.waits_given_up() == 0


def case_no_thread_waits_for_a_whole_recompute():
    def block(x):
        x = dropout(x)
        run_thread(draw)  # this would time out if a lock were held from one draw to the next
        return dropout(x)

    guard.install()
    guard.patches.shared_generator._block_draws.seconds = 10 * WAIT
    assert all(is_right(form, block) for form in FORMS)


def case_a_seed_in_a_backward_hook_is_just_a_seed():
    guard.install()
    other, noise, x = stranger(), [], torch.ones((), requires_grad=True)
    torch.get_rng_state()
    torch.manual_seed(42), other(draw), draw()
    x.register_hook(lambda _: noise.append((torch.manual_seed(42), draw())[1]))
    x.sin().backward()
    assert [*noise, other(draw), draw()] == stream(42, 3)


def case_seeds_keep_torchs_meaning_and_one_line_says_so():
    def tokens(seed):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            for _ in range(4):
                yield draw()

    def observe():
        torch.manual_seed(0)
        answer = tokens(42)  # a server resumes it on any of its threads
        drawn = [hand(functools.partial(next, answer, None)) for hand in hands]
        hands[0](lambda: torch.manual_seed(1)), hands[1](lambda: torch.manual_seed(2))
        return [*drawn, hands[0](draw), draw()]

    hands, said = helpers(), []
    logging.getLogger("fxlab.guard").addFilter(said.append)
    expected = observe()
    guard.install()
    warnings.simplefilter("error")
    torch.manual_seed(0), torch.manual_seed(1)
    assert said == []
    assert observe() == observe() == expected == [*stream(42, 4), None, *stream(2, 2)]
    assert ["own_rng=True" in record.getMessage() for record in said] == [True]


def case_skipping_the_patch_brings_back_torchs_behaviour():
    guard.install(skip=["shared_generator"])
    other = stranger()
    assert not is_right(FORMS[1], lambda x: (other(unevenly), dropout(x))[1])


def case_a_function_may_save_in_its_forward_and_draw_only_in_its_backward():
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.state = torch.get_rng_state()
            return x * 2

        @staticmethod
        def backward(context, gradient):
            torch.set_rng_state(context.state)
            return gradient * torch.rand_like(gradient)

    def gradients():
        torch.manual_seed(0)
        inputs, loss = [torch.ones(2, requires_grad=True) for _ in range(3)], 0
        for x in inputs:
            loader.submit(torch.rand, 3).result(WAIT)
            loss = loss + Noisy.apply(x).sum()
        loss.backward()
        return [x.grad.tolist() for x in inputs]

    loader = ThreadPoolExecutor(1)
    plain = gradients()
    guard.install()
    assert gradients() == plain


def case_a_stranger_may_draw_before_a_second_save_and_take_that_back_after_it():
    """Another thread's recompute does that, and a compiled checkpoint saves once for each operator."""

    class TwoMasks(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.first = torch.get_rng_state()
            torch.rand(4)
            before = run_thread(torch.get_rng_state)
            run_thread(draw)
            context.second = torch.get_rng_state()
            run_thread(lambda: torch.set_rng_state(before))
            return x * torch.rand(4)

        @staticmethod
        def backward(context, gradient):
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(context.second)
                return gradient * torch.rand(4)

    guard.install()
    x = torch.ones(4, requires_grad=True)
    y = TwoMasks.apply(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def case_the_guard_never_makes_a_tensor_while_it_holds_the_shared_generators_lock():
    """The garbage collector could start there, and let in another thread that then freezes the process."""

    def listen(frame, event, function):
        if event == "c_call" and function == torch.default_generator.get_state:
            callers.add(frame.f_code.co_name)

    guard.install()
    stranger()
    callers = set()
    sys.setprofile(listen)
    assert is_right(FORMS[1], dropout)
    sys.setprofile(None)
    assert callers == {"get_rng_state"}  # torch's own calls
