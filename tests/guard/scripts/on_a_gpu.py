"""Checkpoints with dropout on a real GPU. Prints, for each program, whether its gradients were right."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.functional import dropout
from torch.nn.parallel import parallel_apply
from torch.utils.checkpoint import checkpoint

other, seeds = ThreadPoolExecutor(1), itertools.count(1)


def ones():
    return torch.ones(4096, device="cuda", requires_grad=True)


def step(block, is_reentrant):
    x = ones()
    y = checkpoint(block, x, use_reentrant=is_reentrant)
    y.sum().backward()
    return torch.equal(x.grad, y)


def beside(action, block=dropout):
    """Return a block during whose forward pass another thread does an `action`."""
    passes = itertools.count()

    def visited(x):
        if next(passes) == 0:
            other.submit(action).result(60)
        return block(x)

    return visited


def two_forwards_on_new_threads(is_reentrant):
    class Replica(torch.nn.Module):
        def forward(self, x):
            return checkpoint(dropout, x, use_reentrant=is_reentrant)

    # Two replicas, so that parallel_apply starts threads. Only one of them uses the generator.
    inputs = [ones(), ones()]
    outputs = [parallel_apply([Replica(), torch.nn.Identity()], [(x,), (x,)])[0] for x in inputs]
    sum(y.sum() for y in outputs).backward()
    return all(torch.equal(x.grad, y) for x, y in zip(inputs, outputs, strict=True))


def evaluator_with_grad_off(is_reentrant):
    def evaluate():
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                checkpoint(torch.sin, ones(), use_reentrant=is_reentrant)

    return step(beside(evaluate), is_reentrant)


def compile_that_draws(is_reentrant):
    def backend(graph, inputs):
        torch.randn(8, device="cuda")
        return graph

    torch._dynamo.reset()
    fast = torch.compile(lambda x: x + 0, backend=backend)
    return step(lambda x: dropout(fast(x)), is_reentrant)


def seed_in_both_passes_on_a_worker(is_reentrant):
    def block(x):
        torch.manual_seed(7)
        return dropout(x)

    return other.submit(step, block, is_reentrant).result(60)


def cpu_mask_beside_a_prefetcher(is_reentrant):
    """The recompute runs on autograd's device thread, and draws on the CPU there."""
    return step(beside(lambda: torch.rand(7), lambda x: x * torch.rand(4096).cuda()), is_reentrant)


def another_seed_and_no_dropout(is_reentrant):
    return step(
        beside(lambda: torch.manual_seed(next(seeds)), lambda x: x * torch.full_like(x, 2)), is_reentrant
    )


def another_seed(is_reentrant):
    return step(beside(lambda: torch.manual_seed(next(seeds))), is_reentrant)


def another_checkpoint(is_reentrant):
    return step(beside(lambda: checkpoint(dropout, ones(), use_reentrant=False)), is_reentrant)


def another_plain_draw(is_reentrant):
    return step(beside(lambda: torch.rand(8, device="cuda")), is_reentrant)


def outcome(program, is_reentrant):
    try:
        return "right" if program(is_reentrant) else "wrong"
    except RuntimeError as error:
        if not str(error).startswith("fxlab.guard"):
            raise
        return "raises"


threading.Thread(target=threading.Event().wait, daemon=True).start()
programs = [
    two_forwards_on_new_threads,
    evaluator_with_grad_off,
    compile_that_draws,
    seed_in_both_passes_on_a_worker,
    another_seed_and_no_dropout,
    cpu_mask_beside_a_prefetcher,
    another_seed,
    another_checkpoint,
    another_plain_draw,
]
print(json.dumps({each.__name__: sorted({outcome(each, False), outcome(each, True)}) for each in programs}))
