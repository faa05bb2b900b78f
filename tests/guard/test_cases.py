"""Each script in data/cases, plain and guarded. Plain, so that one that stops racing is noticed."""

import re

import pytest
from conftest import assert_triage_knows, release

from fxlab import ledger
from fxlab.experiment.scripts import cases, run_script
from fxlab.processes.runner import runner_for

HARMLESS = {
    "backend_traces_in_pool",
    "checkpoint_dropout_way_round",
    "compiled_code_sets_determinism",
    "compiled_vmap",
    "cond_backward_waits",
    "disable_nonrecursive",
    "import_traces_beside_compile",
    "isolate_recompiles",
    "locals_beside_trace",
    "pickle_rng_functions",
    "seeded_beside_logger",
    "setstate_through_helper",
    "traced_worker_bakes_weight",
}
ALL = "2.11 2.13 2.16"
# The releases on which each fails plain, and part of what it then says. Each passes guarded.
FIXED = {
    "anomaly_mode_deadlock": (ALL, "hang"),
    "block_mask_beside_compile": ("2.13 2.16", "KeyError: 'custom'"),
    "checkpoint_picks_other_graph": (ALL, "CheckpointError"),
    "checkpoint_dropout_gradient": (ALL, "wrong"),
    "config_patch_decorator": ("2.11", "prior should be empty"),
    "cudagraph_step_ended": (ALL, "[True]"),
    "dtype_stuck_after_load": (ALL, "afterwards: torch.bfloat16"),
    "eval_during_compile": (ALL, "dropout stays on"),
    "fork_during_trace": (ALL, "module is not installed"),
    "graphmodule_copied_during_compile": (ALL, "wrong"),
    "leaf_function_swaps_module": (ALL, "wrong"),
    "list_change_lost_in_export": (ALL, "the export undid the change"),
    "many_threads_many_shapes": (ALL, "wrong"),
    "overlapping_make_fx": (ALL, "CURRENT_PATCHER is None"),
    "print_beside_export": (ALL, "fake tensor"),
    "rng_rewound_by_compile": (ALL, "loader drew"),
    "seed_in_each_thread": (ALL, "seeded runs differ in threads"),
    "stream_index_cleared": (ALL, "Index not registered"),
    "triton_autotune_cold": (ALL, "not a mapping"),
}
# These force nothing, or rest on a use after free, so a plain run may get lucky. Each has a forced hazard.
BY_CHANCE = {
    "compile_after_thread_exit": "SIGSEGV|_ensureCUDADeviceGuardSet",
    "fullgraph_warm_calls": "found no compiled frames",
    "parallel_export_load": "_CURRENT_DESERIALIZER",
    "shared_model_six_threads": "symbolically trace|module is not installed",
}
# The releases on which each fails plain, and part of what it says when it fails guarded.
OPEN = {
    "annotate_round_a_pool": ("", "wrong"),
    "buffer_beside_export": (ALL, "OrderedDict mutated during iteration"),
    "compile_during_import": (ALL, "hang"),
    "compiled_autograd_switched_off": (ALL, "the backward ran without compiled autograd"),
    "division_error_changes_thread": ("2.13 2.16", "divisions by zero returned"),
    "export_changes_bystander": (ALL, "wrong"),
    "fake_op_loses_context": (ALL, "new_dynamic_size"),
    "limit_unseen_in_worker": ("2.13 2.16", "FailOnRecompileLimitHit"),
    "reset_beside_calls": (ALL, "SIGSEGV"),
    "sdpa_kernel_left_behind": (ALL, "flash attention is now off"),
    "stance_skips_other_guards": (ALL, "got [2.0, 2.0]"),
    "submodule_replaced_in_trace": (ALL, "module is not installed"),
    "warm_call_waits_for_trace": ("2.11 2.13", "waited for the trace"),
    "warning_filter_lost": (ALL, "the filter is gone"),
}
SLOW_TO_FAIL = {"compile_during_import"}


def failure(runner, name, remedy, **options):
    """Everything that a run said, with its outcome first; or nothing, if it passed."""
    timeout = 8 if name in SLOW_TO_FAIL else 120
    result = run_script(cases()[name], remedy, python=runner.python, timeout=timeout, remedy_options=options)
    if result.outcome == "unavailable":
        pytest.skip(result.detail)
    assert result.outcome != "invalid", result.detail
    said = [result.outcome, result.detail, result.get("printed", ""), *result.tracebacks.values()]
    return "" if result.outcome == "ok" else "\n".join(said)


def fails_with(said, expected):
    """`wrong` is the script's own assertion. A typo in it would be a `crash`."""
    return said.startswith(expected) if expected in ("wrong", "hang") else expected in said


@pytest.mark.fast
def test_every_case_is_in_one_group():
    assert sorted([*HARMLESS, *FIXED, *BY_CHANCE, *OPEN]) == sorted(cases())
    assert OPEN.keys() == {entry["script"] for entry in ledger.entries() if entry["state"] == "open"}


@pytest.mark.parametrize("name", sorted({*HARMLESS, *FIXED, *BY_CHANCE}))
def test_passes_guarded(each_torch, name):
    assert failure(each_torch, name, "guard") == ""


@pytest.mark.parametrize("name", ["seed_in_each_thread", "checkpoint_dropout_gradient"])
def test_passes_with_own_rng(each_torch, name):
    assert failure(each_torch, name, "guard", own_rng=True) == ""


@pytest.mark.parametrize("name", sorted({*HARMLESS, *FIXED}))
def test_plain(each_torch, name, tmp_path):
    releases, expected = FIXED.get(name, ("", ""))
    said = failure(each_torch, name, "none")
    assert fails_with(said, expected) if release(each_torch) in releases else said == "", said
    if said.startswith("crash"):
        assert_triage_knows([said], tmp_path)


@pytest.mark.parametrize("name", sorted(BY_CHANCE.keys() - {"fullgraph_warm_calls"}))
def test_plain_by_chance(name, tmp_path):
    """On the installed torch only, which does not count compiled frames."""
    runs = (failure(runner_for(), name, "none") for _ in range(15))
    said = next((each for each in runs if re.search(BY_CHANCE[name], each)), "")
    assert_triage_knows([said], tmp_path)


@pytest.mark.parametrize("name", sorted(OPEN.keys() - {"reset_beside_calls"}))
def test_what_the_ledger_calls_open_still_fails(each_torch, name):
    releases, expected = OPEN[name]
    plain, guarded = (failure(each_torch, name, remedy) for remedy in ("none", "guard"))
    if name == "limit_unseen_in_worker" and release(each_torch) == "2.11":
        assert plain == guarded == ""
        return
    assert fails_with(guarded, expected), guarded
    expected = "symbolically trace" if name == "warm_call_waits_for_trace" else expected
    assert fails_with(plain, expected) if release(each_torch) in releases else plain == "", plain


@pytest.mark.parametrize("remedy", ["none", "guard"])
def test_a_reset_beside_calls_still_fails(remedy):
    assert any(failure(runner_for(), "reset_beside_calls", remedy).startswith("killed") for _ in range(10))
