import torch
import torch._dynamo
import torch._inductor.compile_fx

from fxlab import guard

from .helpers import compiled, in_thread


def case_a_step_ends_at_its_own_threads_call_or_mark_only():
    from torch._inductor import cudagraph_trees

    fast = compiled(lambda x: x + 1)  # wrapped before install()
    guard.install()
    torch._dynamo.reset()
    manager = object.__new__(cudagraph_trees.CUDAGraphTreeManager)
    manager.running_forwards_with_pending_backwards = False
    for begin_step in (lambda: fast(torch.ones(1)), torch.compiler.cudagraph_mark_step_begin):
        begin_step()
        manager.update_generation()
        in_thread(begin_step)
        assert not manager.can_start_new_generation()
        assert not in_thread(manager.can_start_new_generation)  # as autograd's device thread asks
        begin_step()
        assert manager.can_start_new_generation()
