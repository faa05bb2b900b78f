import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch._dynamo
import torch._inductor.compile_fx

from fxlab import guard

from .helpers import WAIT, compiled, in_thread, parked


def case_a_reused_graph_is_one_whose_guards_pass():
    guard.install()
    fast = compiled(lambda x, n: x * n, dynamic=False)
    with parked(lambda: fast(torch.ones(2), 2)):
        futures = [ThreadPoolExecutor(1).submit(fast, torch.ones(2), n) for n in (2, 3)]
    assert [future.result(WAIT).tolist() for future in futures] == [[2, 2], [3, 3]]


def graphs_after_a_look_that_another_call_overtakes():
    """One thread looks past graph A for graph B, while another thread's call moves B in front of A."""

    def function(x):
        return x + 1

    def pause_in(entry, thread_name, arrived, may_go):
        def pause(_):
            if threading.current_thread().name.startswith(thread_name) and not arrived.is_set():
                arrived.set()
                may_go.wait(WAIT)
            return True

        entry.guard_manager.root.add_lambda_guard(pause, ["a gate"], None)

    graphs, pool = [], ThreadPoolExecutor(1, "other")
    fast = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    fast(torch.ones(2)), fast(torch.ones(3))
    a, b = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
    other_is_at_b, main_is_at_a, b_has_moved = (threading.Event() for _ in range(3))
    pause_in(b, "other", other_is_at_b, main_is_at_a)
    pause_in(a, "Main", main_is_at_a, b_has_moved)
    pool.submit(fast, torch.ones(2)).add_done_callback(lambda _: b_has_moved.set())
    assert other_is_at_b.wait(WAIT)
    assert fast(torch.ones(2)).tolist() == [2, 2]
    return len(graphs)


def case_a_graph_that_moves_during_a_look_is_not_compiled_again():
    misses_it = graphs_after_a_look_that_another_call_overtakes() == 3
    assert misses_it or not torch.__version__.startswith("2.11")  # 2.16 does not miss it
    torch._dynamo.reset()
    guard.install()
    assert graphs_after_a_look_that_another_call_overtakes() == 2
    assert guard.services.compiles.order_is_fixed.is_set() or not misses_it


def case_a_rank_compiles_again_when_guard_collectives_say_that_another_has_missed():
    """With a stand-in for the other rank, whose guards always fail."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def gather(results, mine, group=None):
        results[:] = [mine, False]

    guard.install()
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    torch._dynamo.distributed._GUARD_PG = torch.distributed.group.WORLD
    torch.distributed.all_gather_object = gather
    torch.compiler.set_enable_guard_collectives(True)
    graphs = []
    fast = compiled(lambda x: x + 1, lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        in_thread(fast, torch.ones(2))
    assert len(graphs) == 2
