import warnings

import torch
import torch._dynamo
import torch._inductor.compile_fx

from fxlab import guard

from .helpers import HOLDERS, busy_company, compiled, in_thread


def case_a_graph_traced_while_a_setting_moved_and_moved_back_is_not_kept():
    guard.install()
    steps = [torch.float32, torch.bfloat16]

    @torch.compiler.assume_constant_result
    def loader_moves():
        return bool(steps) and in_thread(torch.set_default_dtype, steps.pop())

    def serve(x):
        loader_moves()
        filled = torch.full((2,), 1001.0, dtype=torch.get_default_dtype())
        loader_moves()
        return x + filled

    fast = compiled(serve)
    assert [fast(torch.zeros(2)).tolist() for _ in range(2)] == [[1001, 1001]] * 2
    assert not steps


def case_a_setting_that_another_thread_changes_for_good_stays_changed():
    guard.install()
    changes = [
        (lambda: torch.set_default_dtype(torch.float64), lambda: torch.get_default_dtype() is torch.float64),
        (lambda: torch.use_deterministic_algorithms(True), torch.are_deterministic_algorithms_enabled),
        (lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True), torch._C._get_cublas_allow_tf32),
    ]
    for change, holds in changes:
        HOLDERS["compile"](lambda change=change: in_thread(change))
        assert holds()


def case_a_backends_own_change_to_a_setting_is_still_undone():
    guard.install()
    with busy_company():
        HOLDERS["compile"](lambda: (torch.set_default_dtype(torch.float64), in_thread(int)))
    assert torch.get_default_dtype() is torch.float32


def case_a_setting_that_never_rests_ends_in_a_warning():
    def flicker():
        torch.set_default_dtype(torch.float64)
        torch.set_default_dtype(torch.float32)

    guard.install()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert HOLDERS["compile"](lambda: in_thread(flicker)).item() == 3
    assert any("is not kept" in str(warning.message) for warning in caught)
