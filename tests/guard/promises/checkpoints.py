import gc

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import checkpoint

from fxlab import guard

from .helpers import busy_company, compiled, in_thread, raises


def block(x, w):
    """A static graph and a dynamic one save tensors of the same shape, with other meanings."""
    return (w.T @ x.T).sin().T if statically_known_true(x.shape[0] % 4 == 0) else (x @ w).sin()


def gradient_is_right(other_thread):
    torch._dynamo.reset()
    fast, x, w = compiled(block), torch.randn(8, 8), torch.randn(8, 8, requires_grad=True)
    loss = checkpoint(fast, x, w, use_reentrant=False).square().sum()
    in_thread(other_thread, fast, torch.randn(6, 8), w)
    [expected] = torch.autograd.grad(block(x, w).square().sum(), w)
    return torch.allclose(torch.autograd.grad(loss, w)[0], expected, atol=1e-3)


def case_a_recompute_keeps_its_graph_when_another_thread_checkpoints():
    guard.install()
    assert gradient_is_right(lambda fast, x, w: checkpoint(fast, x, w, use_reentrant=False))


def case_a_recompute_keeps_its_graph_when_another_thread_only_calls():
    guard.install()
    assert gradient_is_right(lambda fast, x, w: fast(x, w))
    guard.uninstall()
    assert not gradient_is_right(lambda fast, x, w: fast(x, w))


def case_checkpoints_that_do_not_overlap_leave_dynamos_order_alone():
    guard.install()
    fast, w = compiled(lambda x, w: (x * w).sin() + statically_known_true(len(x) == 8)), torch.ones(1)
    w.requires_grad_()

    def step(length):
        loss = checkpoint(fast, torch.zeros(length), w, use_reentrant=False).sum()
        loss.backward()
        return loss.item()

    with busy_company():
        assert [step(8), in_thread(step, 6), step(8)] == [8, 0, 0]  # the newer, dynamic graph comes first


def case_a_failed_checkpoint_does_not_take_another_threads_hooks():
    def fail(x):
        raise torch.OutOfMemoryError("pretend")

    def skip_a_batch():
        try:
            checkpoint(fail, torch.ones(2, requires_grad=True), use_reentrant=False)
        except torch.OutOfMemoryError as error:
            kept = error  # noqa: F841 - a cycle, which only the collector frees

    guard.install()
    gc.disable()
    in_thread(skip_a_batch)
    x = torch.ones(2, requires_grad=True)
    checkpoint(lambda x: (gc.collect(), x.sin())[1], x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, x.cos())
    with raises(torch.OutOfMemoryError, "pretend"):
        checkpoint(fail, x, use_reentrant=False)
