import threading
import warnings

import torch
import torch._dynamo
import torch._inductor.compile_fx

from fxlab import guard

from .helpers import WAIT, in_thread


def case_cuda_graph_state_is_each_threads_own_and_survives_its_exit():
    from torch._inductor import compile_fx, cudagraph_trees

    class AsksInBackward(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + 1)
        backward = staticmethod(lambda context, gradient: (owners.append(replay([])), gradient)[1])

    def record(*args, **options):
        owner = cudagraph_trees.get_container(0)
        return lambda inputs: owner

    def train():
        owners.append(replay([]))
        AsksInBackward.apply(torch.ones(1, requires_grad=True)).backward()

    guard.install()
    cudagraph_trees.cudagraphify_impl, owners = record, []
    replay = compile_fx.cudagraphify(
        abs, device_index=0, stack_traces=[], is_backward=False, is_inference=False
    )
    for _ in range(300):
        (thread := threading.Thread(target=train)).start()
        thread.join(WAIT)
    assert owners[::2] == owners[1::2] and len(set(map(id, owners))) == 300


def case_the_first_second_thread_is_warned_that_no_gpu_has_run_this():
    from torch._inductor import cudagraph_trees

    guard.install()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cudagraph_trees.get_container(0)
        assert not caught
        for _ in range(2):
            in_thread(cudagraph_trees.get_container, 0)
    expected = guard.status()["cuda_graphs"].state == "applied"
    assert sum("tested only briefly" in str(warning.message) for warning in caught) == expected
